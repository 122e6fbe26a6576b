"""DeepSpeed's memory estimators, with shardrun's bytes for 16-bit compute and Adam (docs/memory.md)."""

from torch import nn


def _print(total: int, gpus: int, nodes: int, factor: float, rows: dict[str, tuple[float, float]]) -> None:
    """A row has the bytes of the whole job's host memory, and those of one GPU."""
    print(
        f"shardrun's memory for the weights, gradients and optimizer state of {total / 1e6:.0f}M parameters,"
    )
    print(f"on {nodes} node(s) with {gpus} GPU(s) each. Activations are not counted.")
    print("  per CPU  |  per GPU |   Options")
    for options, (host, gpu) in rows.items():
        print(f"{host * factor / nodes / 2**30:8.2f}GB | {gpu / 2**30:6.2f}GB | {options}")


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: int, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    weights, state = 2 * total_params, 16 * total_params
    rows = {
        "offload_optimizer=cpu": (state, weights + 0.0),
        "offload_optimizer=none": (0, weights + state / (num_gpus_per_node * num_nodes)),
    }
    _print(total_params, num_gpus_per_node, num_nodes, additional_buffer_factor, dict(rows))


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: int,
    largest_layer_params: int,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    ranks = num_gpus_per_node * num_nodes
    # A gathered layer and its gradient.
    layer, state = 4.0 * largest_layer_params, 16 * total_params
    rows = {
        "offload_param=cpu, offload_optimizer=cpu": (state, layer),
        "offload_param=none, offload_optimizer=cpu": (state, layer + 2 * total_params / ranks),
        "offload_param=none, offload_optimizer=none": (0, layer + state / ranks),
    }
    _print(total_params, num_gpus_per_node, num_nodes, additional_buffer_factor, dict(rows))


def _count(module: nn.Module, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse))


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    estimate_zero2_model_states_mem_needs_all_cold(
        _count(model), num_gpus_per_node, num_nodes, additional_buffer_factor
    )


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    largest = max(_count(module, recurse=False) for module in model.modules())
    estimate_zero3_model_states_mem_needs_all_cold(
        _count(model), largest, num_gpus_per_node, num_nodes, additional_buffer_factor
    )
