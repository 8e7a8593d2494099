// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
#include "stand_in.h"

static const struct file_operations operations = { .owner = THIS_MODULE };

int nvidia_modeset_stand_in(void)
{
	return 0;
}
EXPORT_SYMBOL(nvidia_modeset_stand_in);

static int __init start(void)
{
	return nvidia_stand_in() ?: __register_chrdev(NVIDIA_MAJOR, MODESET_MINOR, 1, "nvidia-modeset", &operations);
}

static void __exit stop(void)
{
	__unregister_chrdev(NVIDIA_MAJOR, MODESET_MINOR, 1, "nvidia-modeset");
}

STAND_IN(start, stop);
