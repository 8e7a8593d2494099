//! The count of GPUs and the kernel.

use crate::node::{Node, TOOLKIT_READY};

const CUDA_READY: &str = "run/nvidia/validations/cuda-ready";

#[test]
fn nvml_must_see_the_gpus_that_are_the_drivers() {
    let node = Node::with_driver();
    node.add_pci_device("0000:01:00.0", "0x030000", Some("nvidia"));
    node.add_pci_device("0000:01:00.1", "0x040300", Some("snd_hda_intel"));
    node.add_pci_device("0000:02:00.0", "0x030200", Some("vfio-pci"));
    node.add_pci_device("0000:03:00.0", "0x068000", None);
    node.add_pci_device("0000:04:00.0", "0x030200", None);
    node.write("sys/bus/pci/devices/0000:04:00.0/driver_override", "vfio-pci\n");
    node.passes("COMPONENT=cuda GPUS=1");
    assert!(node.has(CUDA_READY));

    node.add_pci_device("0000:05:00.0", "0x030200", None);
    let cause = "NVML sees 1 of the 2 GPUs on the PCI bus (0000:01:00.0, 0000:05:00.0 without a driver)";
    node.fails("COMPONENT=cuda GPUS=1", cause);
    assert!(node.termination_message().starts_with(cause) && !node.has(CUDA_READY));

    node.passes("COMPONENT=toolkit GPUS=1");
    node.passes("COMPONENT=claim GPUS=1");
    node.passes("COMPONENT=cuda GPUS=1 DISABLE_GPU_COUNT_CHECK=true");
    node.fails("COMPONENT=claim GPUS=0", "NVML sees no GPU");
}

#[test]
fn the_kernel_runs_on_each_gpu_that_is_free() {
    let node = Node::with_driver();
    let log = node.passes("COMPONENT=gpu GPUS=2 OUTPUT_DIR=/elsewhere");
    assert!(
        log.contains("GPU 0 computed 1000 values") && log.contains("GPU 1 computed 1000 values"),
        "{log}"
    );
    assert!(!node.has("elsewhere"));

    node.fails("COMPONENT=cuda GPUS=2 WRONG=1", "on GPU 1 the kernel computed");
    node.fails("COMPONENT=cuda GPUS=2 CONTEXT_ERROR=214", "the kernel does not run on GPU 1: it failed");
    node.fails("COMPONENT=cuda GPUS=2 CUDA_GPUS=1", "CUDA sees 1 of the 2 GPUs");
    node.passes("COMPONENT=cuda WRONG=1 WITH_WORKLOAD=false");
    node.passes("WRONG=1 -c cuda --with-workload=false");
}

#[test]
fn a_gpu_that_refuses_is_excused_only_when_nvml_shows_why() {
    let node = Node::with_driver();
    let (unavailable, out_of_memory) = ("CONTEXT_ERROR=46", "CONTEXT_ERROR=2");
    let (prohibited, exclusive) = ("MODE=2", "MODE=3");
    for (refusal, usage, excuse) in [
        (unavailable, format!("GPUS=2 {exclusive} PROCESSES=1"), "to itself"),
        (unavailable, format!("{exclusive} USED_MIB=300"), "to itself"),
        (unavailable, prohibited.into(), "prohibits"),
        (out_of_memory, "USED_MIB=16300".into(), "have its memory"),
        (out_of_memory, "MIG_GPUS=1 USED_MIB=16300".into(), "have its memory"),
    ] {
        let log = node.passes(&format!("COMPONENT=cuda {refusal} {usage}"));
        assert!(log.contains(excuse), "{log}");
    }
    for refusal in [unavailable, out_of_memory] {
        for usage in ["", "GPUS=2", &format!("{exclusive} USED_MIB=4"), "PROCESSES=3 USED_MIB=8000"] {
            node.fails(&format!("COMPONENT=cuda {refusal} {usage}"), "NVML shows no reason");
        }
    }
    node.fails(&format!("COMPONENT=cuda CONTEXT_ERROR=214 {prohibited}"), "the kernel does not run");
    node.fails("COMPONENT=cuda CUDA_ERROR=46", "CUDA does not start");
    assert!(!node.has(CUDA_READY));
}

#[test]
fn mig_mode_passes_with_instances_and_without() {
    let node = Node::with_driver();
    assert!(node.passes("COMPONENT=cuda GPUS=4 MIG_GPUS=2 CUDA_GPUS=1").contains("GPU 0 computed"));
    node.fails("COMPONENT=cuda GPUS=4 MIG_GPUS=2 CUDA_GPUS=0", "CUDA sees 0");

    node.passes("COMPONENT=cuda GPUS=4 MIG_GPUS=4 CUDA_GPUS=0");
    assert!(node.passes("COMPONENT=plugin").contains("nothing to offer"));
}

#[test]
fn libraries_are_found_without_links_and_missed_without_a_crash() {
    let node = Node::new();
    node.fails("COMPONENT=toolkit", "the runtime did not give this container a usable libnvidia-ml");

    node.inject("usr/local/nvidia/lib64/libnvidia-ml.so.580.1", "usr/local/nvidia/lib64/libcuda.so.580.1");
    node.passes("COMPONENT=gpu");
    node.fails("COMPONENT=toolkit NVML_ERROR=9", "NVML does not start: NVIDIA driver is not loaded");
    assert!(!node.has(TOOLKIT_READY));

    node.remove("usr/local/nvidia/lib64/libcuda.so.580.1");
    node.fails("COMPONENT=gpu", "a usable libcuda");
    node.compile(
        "cuda.c",
        "lib/libcuda.so.1",
        &["-shared", "-fPIC", "-DWITHOUT_LAUNCH", "-Wl,-soname,libcuda.so.1"],
    );
    node.fails("COMPONENT=gpu", "libcuda lacks cuLaunchKernel");
}
