// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
/* Binds the GPUs. Reading one of its devices gives "<version> <number of GPUs>", from which the libraries answer. */
#include <linux/pci.h>

#include "stand_in.h"

static atomic_t gpus;

int nvidia_stand_in(void)
{
	return 0;
}
EXPORT_SYMBOL(nvidia_stand_in);

static int bind_gpu(struct pci_dev *gpu, const struct pci_device_id *id)
{
	atomic_inc(&gpus);
	return 0;
}

static void unbind_gpu(struct pci_dev *gpu)
{
	atomic_dec(&gpus);
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, PCI_ANY_ID) }, {} };
static struct pci_driver driver = { .name = "nvidia", .id_table = ids, .probe = bind_gpu, .remove = unbind_gpu };

static ssize_t describe(struct file *file, char __user *buffer, size_t size, loff_t *position)
{
	char text[64];
	int length = scnprintf(text, sizeof(text), "%s %d\n", DRIVER_VERSION, atomic_read(&gpus));

	return simple_read_from_buffer(buffer, size, position, text, length);
}

static const struct file_operations operations = { .owner = THIS_MODULE, .read = describe };

static int __init start(void)
{
	int error = __register_chrdev(NVIDIA_MAJOR, 0, MODESET_MINOR, "nvidia", &operations);

	if (error)
		return error;
	error = __register_chrdev(NVIDIA_MAJOR, CONTROL_MINOR, 1, "nvidiactl", &operations);
	if (error)
		goto no_control;
	error = pci_register_driver(&driver);
	if (!error)
		return 0;
	__unregister_chrdev(NVIDIA_MAJOR, CONTROL_MINOR, 1, "nvidiactl");
no_control:
	__unregister_chrdev(NVIDIA_MAJOR, 0, MODESET_MINOR, "nvidia");
	return error;
}

static void __exit stop(void)
{
	pci_unregister_driver(&driver);
	__unregister_chrdev(NVIDIA_MAJOR, CONTROL_MINOR, 1, "nvidiactl");
	__unregister_chrdev(NVIDIA_MAJOR, 0, MODESET_MINOR, "nvidia");
}

STAND_IN(start, stop);
