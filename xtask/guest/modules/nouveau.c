// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
#include "stand_in.h"

static int __init start(void)
{
	return 0;
}

static void __exit stop(void)
{
}

STAND_IN(start, stop);
