"""The GPUs that `plan` knows, as their driver describes them."""

import dataclasses

# With no device to ask for its pool, XLA takes this share of the memory that it is told of.
_SHARE_WITHOUT_DEVICE = 0.8
_KIB, _MIB = 2**10, 2**20


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str
    memory_bytes: int
    bytes_per_sec: int
    #: The major part of the compute capability.
    generation: int = 8
    cores: int = 108
    fpus_per_core: int = 64
    clock_ghz: float = 1.41
    shared_bytes_per_core: int = 164 * _KIB
    l2_bytes: int = 40 * _MIB

    def target_config(self, pool_bytes: int) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        device = {
            "cuda_compute_capability": f"{{ major: {self.generation} }}",
            "device_memory_size": int(pool_bytes / _SHARE_WITHOUT_DEVICE),
            "memory_bandwidth": self.bytes_per_sec,
            "l2_cache_size": self.l2_bytes,
            "core_count": self.cores,
            "fpus_per_core": self.fpus_per_core,
            "clock_rate_ghz": self.clock_ghz,
            "shared_memory_per_core": self.shared_bytes_per_core,
            "shared_memory_per_block": 48 * _KIB,
            "shared_memory_per_block_optin": self.shared_bytes_per_core - _KIB,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": 2048,
            "registers_per_block_limit": 2**16,
            "registers_per_core_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
        }
        fields = " ".join(f"{name}: {value}" for name, value in device.items())
        return (
            f'platform_name: "CUDA" device_description_str: "{self.kind}" '
            f"dnn_version_info {{ major: 9 minor: 12 }} gpu_device_info {{ {fields} }}"
        )


CARDS = {
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 42_298_834_944, 1_555 * 10**9),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", int(79.1 * 2**30), 2_039 * 10**9),
    "h100": Card(
        "NVIDIA H100 80GB HBM3",
        int(79.1 * 2**30),
        3_352 * 10**9,
        generation=9,
        cores=132,
        fpus_per_core=128,
        clock_ghz=1.98,
        shared_bytes_per_core=228 * _KIB,
        l2_bytes=50 * _MIB,
    ),
}
