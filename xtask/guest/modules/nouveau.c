// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
#include "stand_in.h"

static int nothing(void)
{
	return 0;
}

STAND_IN("nouveau", nothing);
