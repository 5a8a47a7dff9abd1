from torch import nn

from timetrial.workloads.pytorch import losses
from timetrial.workloads.pytorch.model import PyTorchModel

from .workload import ARMS


def pytorch_model(config, workload):
    def network():
        return nn.Sequential(nn.Linear(2, config.width), nn.Tanh(), nn.Linear(config.width, ARMS))

    loss = losses.ready_made("cross_entropy")
    return PyTorchModel(parameters=config.param_spec(), network=network, loss=loss)
