"""Tells the Baton worker what the cache looks like, and lets it map the tensors."""

import ctypes
import os
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

CUDA_IPC_HANDLE_BYTES = 64


def engine(vllm_config: Any, kv_cache_config: Any) -> dict[str, Any]:
    model = vllm_config.model_config
    settings = model.hf_config.to_dict()
    return {
        "groups": [_group(group) for group in kv_cache_config.kv_cache_groups],
        "blocks": kv_cache_config.num_blocks,
        "ranks": vllm_config.parallel_config.world_size,
        "pid": os.getpid(),
        "tokens_per_step": vllm_config.scheduler_config.max_num_batched_tokens,
        # Everything that a block's bytes depend on. Stored blocks are keyed by it.
        "fingerprint": [
            vllm.__version__,
            model.dtype,
            model.quantization,
            vllm_config.cache_config.cache_dtype,
            {name: settings[name] for name in sorted(settings) if not name.startswith("_")},
        ],
        # A draft model's blocks depend on the token after them.
        "speculates": vllm_config.speculative_config is not None,
    }


def _group(group: Any) -> dict[str, Any]:
    try:
        from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

        return {
            "kind": get_kv_cache_kind(group.manager_config, group.distinct_specs).value,
            "block_size": group.block_size,
            "window": getattr(group.manager_config.params, "sliding_window", None),
        }
    except (ImportError, AttributeError):
        # The worker then learns the group from KV events.
        return {"kind": "unknown", "block_size": 0, "window": None}


def tensors(vllm_config: Any, kv_caches: dict[str, torch.Tensor]) -> dict[str, Any]:
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in kv_caches.values()}
    layers = [
        {
            "memory": list(storages).index(tensor.untyped_storage().data_ptr()),
            "offset": tensor.storage_offset() * tensor.element_size(),
            "shape": tensor.shape,
            "strides": tensor.stride(),
            "item_bytes": tensor.element_size(),
        }
        for tensor in kv_caches.values()
    ]
    return {
        "layers": layers,
        "backends": [backend.get_name() for backend in get_current_attn_backends(vllm_config)],
        "memories": [_share(storage) for storage in storages.values()],
    }


def _share(storage: torch.UntypedStorage) -> dict[str, Any]:
    if storage.device.type == "cpu":
        return {"file": _shared_file(storage.share_memory_().data_ptr())}
    if storage.device.type == "cuda" and torch.version.hip is None:
        return {"cuda": _cuda_handle(storage.data_ptr(), storage.device.index)}
    raise NotImplementedError(f"its cache is on a device of type {storage.device.type}")


def _shared_file(address: int) -> dict[str, Any]:
    """PyTorch keeps the unlinked file open, so another process can open it through /proc."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _permissions, offset, _device, _inode, *name = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            for descriptor in Path(f"/proc/{os.getpid()}/fd").iterdir():
                if descriptor.is_symlink() and [os.readlink(descriptor)] == name:
                    return {"path": descriptor, "offset": int(offset, 16) + address - start}
    raise FileNotFoundError("its cache's shared memory has no open file")


def _cuda_handle(address: int, device: int) -> dict[str, Any]:
    """A handle stands for a whole allocation, of which PyTorch may have given the tensor a part."""
    driver = ctypes.CDLL("libcuda.so.1")
    base = ctypes.c_uint64()
    size = ctypes.c_size_t()
    handle = ctypes.create_string_buffer(CUDA_IPC_HANDLE_BYTES)
    with torch.cuda.device(device):
        error = driver.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
        error = error or driver.cuIpcGetMemHandle(handle, base)
    if error:
        raise OSError(f"CUDA cannot share its cache (error {error})")
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return {"handle": list(handle.raw), "offset": address - base.value, "uuid": uuid}
