// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
#include "stand_in.h"

int nvidia_modeset_stand_in(void)
{
	return 0;
}
EXPORT_SYMBOL(nvidia_modeset_stand_in);

STAND_IN("nvidia-modeset", nvidia_stand_in);
