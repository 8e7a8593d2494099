// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
#include "stand_in.h"

int nvidia_stand_in(void)
{
	return 0;
}
EXPORT_SYMBOL(nvidia_stand_in);

STAND_IN("nvidiactl", nvidia_stand_in);
