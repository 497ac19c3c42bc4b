"""Compiles qjax's programs for an H100 without one, and lists the conversions in their machine code.

    python experiments/gpu_machine_code.py FOLDER [--together]

It needs jax-cuda13-plugin, jax-cuda13-pjrt and nvidia-cuda-nvdisasm, and CUDA's ptxas under CUDA_HOME. Each
probe of the device check is compiled by itself, or with --together as the one program that the check runs.
Then come two trials of cuDNN's convolution, and a small lowered network for each target. FOLDER gets each
program's PTX and machine code. The exit status is 1 if a kernel adds 1.5 × 2²³ to a float, whose bits ptxas
13.0 then stores as a saturated number.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""
CONVERSION = re.compile(r"\b(?:F2IP?|I2FP?|F2FP?|I2IP?|FRND|[HI]G?MMA)(?:\.\w+)*")


def programs(together: bool) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    import jax
    import numpy as np

    import qjax
    from qjax import device_check, nn
    from qjax.device_check import trials

    probes = device_check.all_probes()
    if together:
        yield "the device check", device_check.program(probes), ([probe.arguments for probe in probes],)
    else:
        yield from ((probe.name, probe.function, probe.arguments) for probe in probes)

    for kernel, size in (((7, 7, 3, 64), 16), ((3, 3, 256, 64), 64)):
        probe = trials.convolution((8, 16, 16, kernel[2]), kernel, (2, 2), size)
        yield probe.name, probe.function, probe.arguments

    def network(params: Any, x: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.conv(params[0], x))
        hidden = jax.nn.sigmoid(nn.conv(params[1], hidden)) * hidden + hidden
        return jax.nn.softmax(nn.dense(params[2], hidden.mean((1, 2))))

    key, x = jax.random.key(0), np.random.default_rng(0).normal(size=(32, 8, 8, 4)).astype(np.float32)
    model = qjax.trace(
        network, [nn.init_conv(key, 4, 16), nn.init_conv(key, 16, 16), nn.init_dense(key, 16, 8)], x
    )
    for target in ("generic", "onnxruntime", "litert"):
        integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target=target, ranges="minmax"), x))
        yield f"a network for {target}", lambda integer, x: integer(x), (integer, x)


def machine_code(ptx: Path) -> str:
    cubin = ptx.with_suffix(".cubin")
    subprocess.run([CUDA / "bin/ptxas", "-arch=sm_90a", ptx, "-o", cubin], check=True)
    nvdisasm = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm"))
    code = subprocess.run([nvdisasm, "-c", cubin], check=True, capture_output=True, text=True).stdout
    ptx.with_suffix(".sass").write_text(code)
    return code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--together", action="store_true")
    options = parser.parse_args()
    os.environ.update(
        JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", JAX_ENABLE_COMPILATION_CACHE="0"
    )
    import jax
    from jax.experimental import topologies

    device = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]
    sharding, suspect = jax.sharding.SingleDeviceSharding(device), False
    for name, function, arguments in programs(options.together):
        folder = options.folder / re.sub(r"\W+", "-", name)
        flags = {
            "xla_dump_to": str(folder),
            "xla_dump_emitter_re": ".*",
            "xla_gpu_dump_llvmir": True,
            "xla_gpu_autotune_level": 0,
            "xla_gpu_cuda_data_dir": str(CUDA),
        }
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
        jax.jit(function).lower(*shapes).compile(flags)
        code = "".join(map(machine_code, sorted(folder.glob("*.ptx"))))
        found = Counter(CONVERSION.findall(code))
        adds_magic = bool(re.search(r"FADD.* 12582912", code))
        suspect |= adds_magic
        print(f"{name}: {'ADDS 1.5 × 2²³; ' * adds_magic}{', '.join(sorted(found)) or 'no conversion'}")
    sys.exit(suspect)


if __name__ == "__main__":
    main()
