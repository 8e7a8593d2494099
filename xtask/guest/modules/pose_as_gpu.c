// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
/* QEMU emulates no NVIDIA device, so this relabels its "edu" device in sysfs. */
#include <linux/module.h>
#include <linux/pci.h>

static int __init pose_init(void)
{
	struct pci_dev *edu = pci_get_device(0x1234, 0x11e8, NULL);

	if (!edu)
		return -ENODEV;
	edu->vendor = PCI_VENDOR_ID_NVIDIA;
	edu->device = 0x2330;
	edu->class = PCI_CLASS_DISPLAY_3D << 8;
	pci_dev_put(edu);
	return 0;
}
module_init(pose_init);
MODULE_LICENSE("GPL");
