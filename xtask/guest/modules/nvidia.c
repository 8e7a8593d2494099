// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
/* Binds the GPUs. Reading one of its devices gives "<version> <number of GPUs>", from which the libraries answer. */
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#include "stand_in.h"

static atomic_t gpus;
/* The XID that the GPU has raised, until a reset takes it back. */
static unsigned xid;
module_param(xid, uint, 0644);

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

/* Any write resets the GPU. */
static ssize_t reset(struct file *file, const char __user *buffer, size_t size, loff_t *position)
{
	xid = 0;
	return size;
}

static const struct file_operations operations = { .owner = THIS_MODULE, .read = describe, .write = reset };

/* The same, as the configuration of NVIDIA's mock NVML. */
static int describe_to_mock(struct seq_file *file, void *unused)
{
	seq_puts(file, "version: '1.0'\n"
		       "system: {driver_version: '" DRIVER_VERSION "', nvml_version: '12." DRIVER_VERSION "',\n"
		       "  cuda_version_major: 12, cuda_version_minor: 4}\n"
		       "device_defaults:\n"
		       "  name: Stand-in\n"
		       "  brand: nvidia\n"
		       "  architecture: hopper\n"
		       "  compute_capability: {major: 9, minor: 0}\n"
		       "  memory: {total_bytes: 85899345920}\n"
		       "  mig: {mode_current: disabled, mode_pending: disabled, max_gpu_instances: 7}\n");
	if (xid)
		seq_printf(file, "  failure: {mode: ecc_uncorrectable, xid: {code: %u}}\n", xid);
	seq_puts(file, "devices:\n"
		       "- {index: 0, minor_number: 0, uuid: GPU-00000000-0000-0000-0000-000000000010,\n"
		       "  pci: {bus_id: '0000:00:10.0'}}\n");
	return 0;
}

static int __init start(void)
{
	int error = __register_chrdev(NVIDIA_MAJOR, 0, MODESET_MINOR, "nvidia", &operations);

	if (error)
		return error;
	error = __register_chrdev(NVIDIA_MAJOR, CONTROL_MINOR, 1, "nvidiactl", &operations);
	if (error)
		goto no_control;
	error = pci_register_driver(&driver);
	if (!error) {
		proc_create_single("mock-nvml.yaml", 0444, proc_mkdir("driver/nvidia", NULL), describe_to_mock);
		return 0;
	}
	__unregister_chrdev(NVIDIA_MAJOR, CONTROL_MINOR, 1, "nvidiactl");
no_control:
	__unregister_chrdev(NVIDIA_MAJOR, 0, MODESET_MINOR, "nvidia");
	return error;
}

static void __exit stop(void)
{
	remove_proc_subtree("driver/nvidia", NULL);
	pci_unregister_driver(&driver);
	__unregister_chrdev(NVIDIA_MAJOR, CONTROL_MINOR, 1, "nvidiactl");
	__unregister_chrdev(NVIDIA_MAJOR, 0, MODESET_MINOR, "nvidia");
}

STAND_IN(start, stop);
