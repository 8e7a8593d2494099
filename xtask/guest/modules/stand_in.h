/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0 */
/* What the stand-in modules share. Like the real ones, each is pinned while its device is open. */
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>

int nvidia_stand_in(void);
int nvidia_modeset_stand_in(void);

/* Registers /dev/<device_name>. Calling `dependency` makes the kernel record who needs whom. */
#define STAND_IN(device_name, dependency)                                   \
	static const struct file_operations operations = {                  \
		.owner = THIS_MODULE,                                       \
	};                                                                  \
	static struct miscdevice device = {                                 \
		.minor = MISC_DYNAMIC_MINOR,                                \
		.name = device_name,                                        \
		.fops = &operations,                                        \
	};                                                                  \
	static int __init stand_in_init(void)                               \
	{                                                                   \
		return dependency() ?: misc_register(&device);              \
	}                                                                   \
	static void __exit stand_in_exit(void)                              \
	{                                                                   \
		misc_deregister(&device);                                   \
	}                                                                   \
	module_init(stand_in_init);                                         \
	module_exit(stand_in_exit);                                         \
	MODULE_VERSION(DRIVER_VERSION);                                     \
	MODULE_LICENSE("GPL")
