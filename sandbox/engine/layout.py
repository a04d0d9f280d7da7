"""Where a model's memory goes on some hardware, and the checks that vLLM makes on the way."""

from argparse import Namespace
from bisect import bisect_right

from sandbox.engine.catalog import V5E, Hardware, checkpoint
from sandbox.engine.failures import BootError, out_of_memory

KIB_PER_GIB = 2**20
_GPU_ACTIVATIONS_GIB = 0.51
_TOKENS_PER_IMAGE = 2496


class Layout:
    def __init__(self, arguments: Namespace, hardware: Hardware, kv_limit: int | None = None):
        """`kv_limit` shrinks the KV pool until it holds one request of that many tokens."""
        self._arguments = arguments
        self._hardware = hardware
        self.chip = chip = hardware.chip
        self.chips: int = arguments.tensor_parallel_size
        self.model = checkpoint(arguments.model)
        self.max_num_seqs: int = arguments.max_num_seqs or 256
        self.batched_tokens: int = arguments.max_num_batched_tokens or chip.default_batched_tokens
        self.cap_gib: float = chip.memory_gib * self.chips * arguments.gpu_memory_utilization
        self.weights_gib = self.model.weights_gib(chip)
        reserved = 0 if chip.is_tpu else _GPU_ACTIVATIONS_GIB * self.chips
        self.pool_kib: float = (self.cap_gib - self.weights_gib - reserved) * KIB_PER_GIB
        if kv_limit is not None:
            self.pool_kib = min(self.pool_kib, self.request_kib(kv_limit))
        asked = arguments.max_model_len or self.model.size.context
        self.max_model_len: int = max(1, self.longest_request()) if asked == -1 else asked

    @property
    def pool_gib(self) -> float:
        return self.pool_kib / KIB_PER_GIB

    @property
    def concurrency(self) -> float:
        return self.pool_kib / self.request_kib(self.max_model_len)

    @property
    def kv_tokens(self) -> int:
        return int(self.concurrency * self.max_model_len)

    def request_kib(self, tokens: int) -> float:
        size = self.model.size
        # A KV head cannot be split, so with more chips than heads it is copied.
        sliding = size.sliding_kib * max(1, self.chips / size.sliding_heads)
        full = size.global_kib * max(1, self.chips / size.global_heads)
        if self.chip.is_tpu:
            return (sliding + full) * tokens
        in_bf16 = full * tokens + sliding * min(tokens, size.window + 2 * self.batched_tokens)
        return in_bf16 / 2 if self._arguments.kv_cache_dtype.startswith("fp8") else in_bf16

    def longest_request(self) -> int:
        lengths = range(1, self.model.size.context + 1)
        return bisect_right(lengths, self.pool_kib, key=self.request_kib)

    def check_config(self) -> None:
        if self.max_model_len > (context := self.model.size.context):
            raise BootError(
                "config",
                "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
                f"  Value error, User-specified max_model_len ({self.max_model_len}) is greater "
                f"than the derived max_model_len (max_position_embeddings={context} or "
                "model_max_length=None in model's config.json).",
            )
        if self.chips > self._hardware.count:
            raise BootError(
                "config",
                f"ValueError: World size ({self.chips}) is larger than the number of available "
                f"{'TPU' if self.chip.is_tpu else 'GPU'}s ({self._hardware.count}) in this node.",
            )
        if self.batched_tokens < self.max_num_seqs:
            raise BootError(
                "config",
                f"ValueError: max_num_batched_tokens ({self.batched_tokens}) must be greater than "
                f"or equal to max_num_seqs ({self.max_num_seqs}).",
            )
        if self._needs_whole_images() and self.batched_tokens < _TOKENS_PER_IMAGE:
            raise BootError(
                "config",
                "ValueError: Chunked MM input disabled but max_tokens_per_mm_item "
                f"({_TOKENS_PER_IMAGE}) is larger than max_num_batched_tokens "
                f"({self.batched_tokens}). Please increase max_num_batched_tokens.",
            )

    def check_weights(self) -> None:
        if self.chip.is_tpu and self.model.precision != "bf16":
            raise BootError(
                "weights",
                "NotImplementedError: compressed-tensors quantization method not supported. "
                "Supported methods are dict_keys([None, 'fp8'])",
            )
        if self.weights_gib > self.chip.memory_gib * self.chips:
            raise BootError("weights", out_of_memory(self.chip.is_tpu, self.chip.memory_gib))

    def check_cache(self) -> None:
        if self.pool_kib <= 0 and self.chip.is_tpu:
            raise BootError(
                "cache",
                f"ValueError: total_hbm_used_gb={self.weights_gib:.2f}GiB exceeds "
                f"total_hbm_limit_cap_gb={self.cap_gib:.2f}GiB by {-self.pool_gib:.2f}GiB. Please "
                "consider increasing --gpu-memory-utilization.",
            )
        if self.pool_kib <= 0:
            raise BootError(
                "cache",
                "ValueError: No available memory for the cache blocks. Try increasing "
                "`gpu_memory_utilization` when initializing the engine.",
            )
        if self.concurrency < 1:
            needed = self.request_kib(self.max_model_len) / KIB_PER_GIB
            raise BootError(
                "cache",
                "ValueError: To serve at least one request with the model's max seq len "
                f"({self.max_model_len}), ({needed:.2f} GiB KV cache is needed, which is larger "
                f"than the available KV cache memory ({self.pool_gib:.2f} GiB). Based on the "
                "available memory, the estimated maximum model length is "
                f"{self.longest_request()}. Try increasing `gpu_memory_utilization` or decreasing "
                "`max_model_len` when initializing the engine.",
            )

    def check_compile(self) -> None:
        if self.chip is V5E and self._arguments.gpu_memory_utilization >= 0.95:
            raise BootError("compile", out_of_memory(True, self.chip.memory_gib))

    def _needs_whole_images(self) -> bool:
        limits = self._arguments.limit_mm_per_prompt
        text_only = self._arguments.language_model_only or (limits and not any(limits.values()))
        return bool(self._arguments.disable_chunked_mm_input) and not text_only
