// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
#include "stand_in.h"

static const struct file_operations operations = { .owner = THIS_MODULE };
/* The kernel chooses it, so it must be read from /proc/devices. */
static int major;

static int __init start(void)
{
	major = nvidia_stand_in() ?: register_chrdev(0, "nvidia-uvm", &operations);
	return min(major, 0);
}

static void __exit stop(void)
{
	unregister_chrdev(major, "nvidia-uvm");
}

STAND_IN(start, stop);
