"""The graph network in PyTorch. Whatever is summed comes from a norm, and so is fp32."""

from typing import Any

import torch
from torch import nn

from timetrial.datasets.graphs.batches import EDGE_FEATURES, NODE_FEATURES, GraphsTuple
from timetrial.workloads.families.gnn import metrics
from timetrial.workloads.families.gnn.config import GnnConfig
from timetrial.workloads.pytorch import layers, losses
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def _update(sizes: list[tuple[int, int]], config: GnnConfig) -> nn.Sequential:
    update = nn.Sequential()
    for n, (inputs, outputs) in enumerate(sizes):
        update.add_module(f"dense_{n}", nn.Linear(inputs, outputs))
        update.add_module(f"norm_{n}", layers.layer_norm(outputs))
        update.add_module(f"activation_{n}", nn.ReLU())
        update.add_module(f"dropout_{n}", nn.Dropout(config.dropout_rate))
    return update


def _sums(rows: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, owners, rows)


def _owners(counts: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Each row's graph. Given the size, it needn't wait for the device."""
    return torch.repeat_interleave(counts, output_size=len(rows))


class GraphNetwork(nn.Module):
    def __init__(self, config: GnnConfig) -> None:
        super().__init__()
        self.node_embedder = nn.Linear(NODE_FEATURES, config.embed_width)
        self.edge_embedder = nn.Linear(EDGE_FEATURES, config.embed_width)
        self.graph_network: Any = nn.ModuleList()
        for step in range(config.steps):
            updates = {f"update_{part}_fn": _update(s, config) for part, s in config.updates(step)}
            self.graph_network.append(nn.ModuleDict(updates))
        self.decoder = layers.ExactLinear(config.hidden_widths[-1], config.outputs)

    def forward(self, graphs: GraphsTuple) -> torch.Tensor:
        nodes = self.node_embedder(graphs.nodes).float()
        edges = self.edge_embedder(graphs.edges).float()
        count, ends = len(graphs.n_node), (graphs.senders, graphs.receivers)
        of_node, of_edge = _owners(graphs.n_node, nodes), _owners(graphs.n_edge, edges)
        shared = nodes.new_zeros(count, self.decoder.out_features)
        for step in self.graph_network:
            at_ends = [nodes.index_select(0, end) for end in ends]
            edges = step.update_edge_fn(
                torch.cat((edges, *at_ends, shared.index_select(0, of_edge)), 1)
            )
            sums = [_sums(edges, end, len(nodes)) for end in ends]
            nodes = step.update_node_fn(
                torch.cat((nodes, *sums, shared.index_select(0, of_node)), 1)
            )
            sums = [_sums(nodes, of_node, count), _sums(edges, of_edge, count)]
            shared = step.update_global_fn(torch.cat((*sums, shared), 1))
        return self.decoder(shared)


def pytorch_model(config: GnnConfig, workload: PyTorchWorkload) -> PyTorchModel:
    return PyTorchModel(
        parameters=config.param_spec(),
        network=lambda: GraphNetwork(config),
        loss=metrics.loss(losses.ready_made("binary_cross_entropy")),
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
    )
