"""Variants of vllm-gaudi that mend one of its faults, as a later release might, or break a hook."""

from importlib import import_module
from unittest import mock

import torch

RUNNER = "vllm_gaudi.v1.worker.hpu_model_runner"


def around(owner, name):
    """Replace a function with the decorated one, which is handed the old one first."""
    old = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **kwargs: new(old, *args, **kwargs))


def mend_windows():
    """Every model with a window gets window metadata, whose decode usage gains a first slot."""
    module = import_module(RUNNER)
    runner, processor = module.HPUModelRunner, module.HPUAttentionMetadataProcessor
    module.is_interleaved = lambda config: True

    @around(processor, "_set_attn_bias_for_sliding_window")
    def _(build, self, metadata, batch, query_len, window, *rest):
        exact = build(self, metadata, batch, query_len, window, *rest)
        shorter = build(self, metadata, batch, query_len, window - 1, *rest)
        exact.window_attn_bias[..., :-query_len] = shorter.window_attn_bias[..., :-query_len]
        return exact

    @around(runner, "_create_decode_input_data")
    def _(create, self, *args):
        with mock.patch.object(self, "interleaved_sliding_window", False):
            step = create(self, *args)
        metadata = step.attn_metadata
        groups, usage = metadata.block_groups, metadata.block_usage.long()
        later = (groups[:, None] == groups).triu() & (groups >= 0)
        first = (later.long() * usage).sum(1) - self.sliding_window
        metadata.window_block_list, metadata.window_block_groups = metadata.block_list, groups
        metadata.window_block_usage = torch.stack([first, usage])
        return step

    @around(processor, "_set_block_mapping")
    def _(set_mapping, self, metadata, batch, device, dtype, is_window_block=False):
        if not is_window_block:
            return set_mapping(self, metadata, batch, device, dtype)
        first, usage = metadata.window_block_usage
        metadata = metadata._replace(window_block_usage=usage)
        metadata = set_mapping(self, metadata, batch, device, dtype, True)
        metadata.window_attn_bias.masked_fill_(torch.arange(128) < first[:, None], -1e30)
        return metadata


def mend_sinks():
    """Each of a sequence's blocks counts an equal part of the sink."""

    @around(import_module("vllm_gaudi.extension.ops"), "pipelined_pa")
    def _(attend, scores, value, bias, groups, mapping, sink, **rest):
        if sink is not None:
            blocks = (mapping.float() @ mapping.float().sum(0)).clamp(min=1)
            sink = sink - blocks.log().view(-1, *[1] * (sink.dim() - 1))
            scores = scores.float()
        return attend(scores, value, bias, groups, mapping, sink, **rest)


def mend_caps():
    """The layer keeps the cap, and applies it in its own product and in place of FusedSDPA."""
    impl = import_module("vllm_gaudi.attention.backends.hpu_attn").HPUAttentionImpl
    initialize = impl.__init__

    def keeping(self, heads, size, scale, kv, alibi, sliding_window, dtype, logits_soft_cap, *rest):
        initialize(self, heads, size, scale, kv, alibi, sliding_window, dtype, None, *rest)
        self.cap = logits_soft_cap

    impl.__init__ = keeping

    @around(impl, "common_attention_args")
    def _(common, self, *args):
        def product(query, key):
            return self.cap * (self.matmul_qk(query, key) / self.cap).tanh()

        def attend(query, key, value, mask, dropout, causal, scale, *_):
            group = query.shape[1] // key.shape[1]
            key, value = (x.repeat_interleave(group, 1).float() for x in (key, value))
            scores = product(query.float() * scale, key.mT)
            scores += torch.full_like(scores, -torch.inf).triu(1) if mask is None else mask
            return (scores.softmax(-1) @ value).to(query.dtype)

        capped = {"matmul_qk_op": product, "fsdpa_op": attend} if self.cap else {}
        return common(self, *args) | capped


def fuse_the_decode():
    """Its decode no longer calls the layer's product, through which the plugin caps logits."""

    @around(import_module("vllm_gaudi.extension.ops"), "flat_pa")
    def _(attend, **arguments):
        return attend(**arguments | {"matmul_qk_op": torch.matmul})


RELEASES = {
    "mended windows": mend_windows,
    "mended sinks": mend_sinks,
    "mended caps": mend_caps,
    "fused decode": fuse_the_decode,
}
