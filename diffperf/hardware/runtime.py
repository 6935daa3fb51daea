"""The host and the frameworks that drive whole models."""

from typing import Any

import equinox as eqx
from jax import Array

from diffperf.hardware.fields import fitted

_BACKGROUND = "the traffic of replicas, rings and chunks"


def _step(stack: str) -> Any:
    meaning = f"Time between two steps of {stack} that the GPU cannot hide"
    return fitted(meaning, "s", prior=0.5e-3, bounds=(1e-5, 10e-3), spread=1.5)


def _sequence(stack: str) -> Any:
    meaning = f"What each running request adds to a step of {stack}"
    return fitted(meaning, "s", prior=10e-6, bounds=(0.1e-6, 200e-6), spread=1.5)


def _layer_launch(stack: str) -> Any:
    meaning = f"Host time of {stack} to launch one layer in a step with prompts"
    return fitted(meaning, "s", prior=0.4e-3, bounds=(20e-6, 2e-3))


def _request(stack: str) -> Any:
    meaning = (
        f"Time for a request to reach the scheduler of {stack}, and its first token the client"
    )
    return fitted(meaning, "s", prior=15e-3, bounds=(0.2e-3, 0.5), spread=1)


def _prompt_token(stack: str) -> Any:
    meaning = f"What each token of a prompt adds to a request in {stack}, mostly to tokenise it"
    return fitted(meaning, "s", prior=2e-6, bounds=(0.05e-6, 100e-6), spread=1)


def _kernel_ratio(kind: str, stack: str) -> Any:
    meaning = f"Time of the {kind} of {stack} beyond their floor, over the calibrated ones'"
    return fitted(meaning, prior=1.0, bounds=(0.05, 8.0), spread=0.3)


def _attention_ratio(stack: str, prior: float) -> Any:
    meaning = f"Time of the attention kernels of {stack}, over that of the calibrated ones"
    return fitted(meaning, prior=prior, bounds=(0.3, 6.0))


def _unfused(stack: str, prior: float) -> Any:
    meaning = f"Share of an eager trainer's extra passes that {stack} does not fuse"
    return fitted(meaning, prior=prior, bounds=(0.002, 1.0), spread=1.0)


def _op_launch(stack: str, prior: float) -> Any:
    meaning = f"Host time that {stack} adds to launching each op"
    return fitted(meaning, "s", prior=prior, bounds=(1e-6, 1e-3), spread=1.2)


def _peer(stack: str, when: str = "") -> Any:
    meaning = f"Host time that {stack} adds to a collective for each other rank{when}"
    return fitted(meaning, "s", prior=1e-6, bounds=(1e-8, 2e-3), spread=2.5)


def _collective_sms(stack: str) -> Any:
    meaning = f"SMs that a large collective of {stack} holds, even while it waits for the network"
    source = "NCCL's 16 to 32 channels on NVLink"
    return fitted(meaning, prior=24, bounds=(1, 100), spread=0.05, source=source)


def _overlapped(traffic: str, stack: str, prior: float, spread: float = 1.0) -> Any:
    meaning = f"Share of {traffic} that {stack} runs beside kernels"
    return fitted(meaning, prior=prior, bounds=(0.002, 1.0), spread=spread)


def _handoff(stack: str, prior: float) -> Any:
    meaning = f"Host time of {stack} to pass a microbatch between stages"
    return fitted(meaning, "s", prior=prior, bounds=(1e-5, 0.2), spread=1.5)


class Runtime(eqx.Module):
    """Costs of launching and overlapping work, and of serving and training loops.

    Each server and each trainer has the same set of parameters, prefixed with its name. "The
    calibrated kernels" are those that the other groups describe.
    """

    kernel_launch: Array = fitted(
        "Host time to launch one kernel from a framework, without a CUDA graph",
        "s",
        prior=5e-6,
        bounds=(1.5e-6, 40e-6),
    )
    graph_launch: Array = fitted(
        "Host time to launch a CUDA graph", "s", prior=5e-6, bounds=(1e-6, 40e-6)
    )
    interference: Array = fitted(
        "Slowdown beside a busy neighbour, on top of the shares of saturated resources",
        prior=0.05,
        bounds=(0.005, 0.4),
    )
    vllm_step: Array = _step("vLLM")
    vllm_sequence: Array = _sequence("vLLM")
    vllm_layer_launch: Array = _layer_launch("vLLM")
    vllm_request: Array = _request("vLLM")
    vllm_token: Array = _prompt_token("vLLM")
    vllm_matmul: Array = _kernel_ratio("16-bit matmuls", "vLLM")
    vllm_fp8_matmul: Array = _kernel_ratio("8-bit matmuls", "vLLM")
    vllm_fp4_matmul: Array = _kernel_ratio("4-bit matmuls", "vLLM")
    vllm_experts: Array = _kernel_ratio("experts in decode", "vLLM")
    vllm_prompt_experts: Array = _kernel_ratio("experts for prompts", "vLLM")
    vllm_attention: Array = _kernel_ratio("decode attention", "vLLM")
    vllm_prompt_attention: Array = _kernel_ratio("prompt attention", "vLLM")
    vllm_streaming: Array = _kernel_ratio("norms and activations", "vLLM")
    vllm_network: Array = _kernel_ratio("collectives", "vLLM")
    trtllm_step: Array = _step("TensorRT-LLM")
    trtllm_sequence: Array = _sequence("TensorRT-LLM")
    trtllm_layer_launch: Array = _layer_launch("TensorRT-LLM")
    trtllm_request: Array = _request("TensorRT-LLM")
    trtllm_token: Array = _prompt_token("TensorRT-LLM")
    trtllm_matmul: Array = _kernel_ratio("16-bit matmuls", "TensorRT-LLM")
    trtllm_fp8_matmul: Array = _kernel_ratio("8-bit matmuls", "TensorRT-LLM")
    trtllm_fp4_matmul: Array = _kernel_ratio("4-bit matmuls", "TensorRT-LLM")
    trtllm_experts: Array = _kernel_ratio("experts in decode", "TensorRT-LLM")
    trtllm_prompt_experts: Array = _kernel_ratio("experts for prompts", "TensorRT-LLM")
    trtllm_attention: Array = _kernel_ratio("decode attention", "TensorRT-LLM")
    trtllm_prompt_attention: Array = _kernel_ratio("prompt attention", "TensorRT-LLM")
    trtllm_streaming: Array = _kernel_ratio("norms and activations", "TensorRT-LLM")
    trtllm_network: Array = _kernel_ratio("collectives", "TensorRT-LLM")
    sglang_step: Array = _step("SGLang")
    sglang_sequence: Array = _sequence("SGLang")
    sglang_layer_launch: Array = _layer_launch("SGLang")
    sglang_request: Array = _request("SGLang")
    sglang_token: Array = _prompt_token("SGLang")
    sglang_matmul: Array = _kernel_ratio("16-bit matmuls", "SGLang")
    sglang_fp8_matmul: Array = _kernel_ratio("8-bit matmuls", "SGLang")
    sglang_fp4_matmul: Array = _kernel_ratio("4-bit matmuls", "SGLang")
    sglang_experts: Array = _kernel_ratio("experts in decode", "SGLang")
    sglang_prompt_experts: Array = _kernel_ratio("experts for prompts", "SGLang")
    sglang_attention: Array = _kernel_ratio("decode attention", "SGLang")
    sglang_prompt_attention: Array = _kernel_ratio("prompt attention", "SGLang")
    sglang_streaming: Array = _kernel_ratio("norms and activations", "SGLang")
    sglang_network: Array = _kernel_ratio("collectives", "SGLang")
    eager_layer: Array = fitted(
        "Host time of a server to launch one layer with no CUDA graph at all",
        "s",
        prior=0.75e-3,
        bounds=(50e-6, 5e-3),
        source="22 to 23 ms a token for 28 layers, measured with vLLM on an A800",
    )
    collective_sms: Array = _collective_sms("a program")
    train_step: Array = fitted(
        "Host time between optimiser steps: loading data, clipping and logging",
        "s",
        prior=20e-3,
        bounds=(1e-3, 0.3),
        spread=1,
    )
    train_traffic: Array = fitted(
        "An eager trainer's passes over tensors, over those of fully fused kernels",
        prior=2.0,
        bounds=(1.0, 8.0),
    )
    train_casts: Array = fitted(
        "Passes over a tensor to narrow it for a matmul: finding its scale, and casting",
        prior=1.2,
        bounds=(0.2, 6.0),
    )
    train_permutes: Array = fitted(
        "A trainer's passes over the routed tokens, beyond those of a server's fused kernels",
        prior=3.0,
        bounds=(0.2, 40.0),
        spread=0.8,
    )
    train_expert: Array = fitted(
        "Idle time for each local expert, whose matmuls the host launches once it has the counts",
        "s",
        prior=20e-6,
        bounds=(1e-6, 1e-3),
        spread=1,
    )
    train_dispatch: Array = _overlapped("expert dispatch within a domain", "a trainer", 0.3)
    train_far_dispatch: Array = _overlapped("expert dispatch between domains", "a trainer", 0.3)
    megatron_attention: Array = _attention_ratio("Megatron-LM", 1.0)
    megatron_unfused: Array = _unfused("Megatron-LM", 0.2)
    megatron_launch: Array = _op_launch("Megatron-LM", 15e-6)
    megatron_peer: Array = _peer("Megatron-LM")
    megatron_piped_peer: Array = _peer("Megatron-LM", " while a pipeline crosses the network")
    megatron_sms: Array = _collective_sms("Megatron-LM")
    # These two have tight priors, read from Megatron-LM's code: it exposes only the first piece of
    # a pipelined tensor-parallel collective, and runs the other collectives asynchronously.
    megatron_overlap: Array = _overlapped(
        "tensor-parallel traffic", "Megatron-LM", 0.9, spread=0.02
    )
    megatron_prefetch: Array = _overlapped(_BACKGROUND, "Megatron-LM", 0.95, spread=0.02)
    megatron_handoff: Array = _handoff("Megatron-LM", 0.3e-3)
    foundry_attention: Array = _attention_ratio("LLM Foundry", 2.5)
    foundry_unfused: Array = _unfused("LLM Foundry", 0.9)
    foundry_launch: Array = _op_launch("LLM Foundry", 15e-6)
    foundry_peer: Array = _peer("LLM Foundry")
    foundry_piped_peer: Array = _peer("LLM Foundry", " while a pipeline crosses the network")
    foundry_sms: Array = _collective_sms("LLM Foundry")
    foundry_overlap: Array = _overlapped("tensor-parallel traffic", "LLM Foundry", 0.1)
    foundry_prefetch: Array = _overlapped(_BACKGROUND, "LLM Foundry", 0.85)
    foundry_handoff: Array = _handoff("LLM Foundry", 1e-3)
    torchtitan_attention: Array = _attention_ratio("torchtitan", 1.3)
    torchtitan_unfused: Array = _unfused("torchtitan", 0.3)
    torchtitan_launch: Array = _op_launch("torchtitan", 20e-6)
    torchtitan_peer: Array = _peer("torchtitan")
    torchtitan_piped_peer: Array = _peer("torchtitan", " while a pipeline crosses the network")
    torchtitan_sms: Array = _collective_sms("torchtitan")
    torchtitan_overlap: Array = _overlapped("tensor-parallel traffic", "torchtitan", 0.3)
    torchtitan_prefetch: Array = _overlapped(_BACKGROUND, "torchtitan", 0.85)
    torchtitan_handoff: Array = _handoff("torchtitan", 1e-3)
    nanotron_attention: Array = _attention_ratio("Nanotron", 1.5)
    nanotron_unfused: Array = _unfused("Nanotron", 0.7)
    nanotron_launch: Array = _op_launch("Nanotron", 40e-6)
    nanotron_peer: Array = _peer("Nanotron")
    nanotron_piped_peer: Array = _peer("Nanotron", " while a pipeline crosses the network")
    nanotron_sms: Array = _collective_sms("Nanotron")
    nanotron_overlap: Array = _overlapped("tensor-parallel traffic", "Nanotron", 0.05)
    nanotron_prefetch: Array = _overlapped(_BACKGROUND, "Nanotron", 0.5)
    nanotron_handoff: Array = _handoff("Nanotron", 3e-3)
