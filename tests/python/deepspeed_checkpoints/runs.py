"""Small training runs that either DeepSpeed or shardrun can make, on one, two or three ranks."""

import dataclasses

import torch
from torch import nn

SAVED_AT, STEPS, ROWS = 5, 9, 12
CLIENT_STATE = {"epoch": 7, "seen": [1, 2]}
_ADAM = {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.1}
_WARMUP = {"warmup_min_lr": 0.002, "warmup_max_lr": 0.02, "warmup_num_steps": 8, "warmup_type": "linear"}


class Model(nn.Module):
    """Its sizes leave padding. It has tied and frozen weights, buffers of three types, and extra state."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 5)
        self.up = nn.Linear(5, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.down = nn.Linear(7, 5)
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.register_buffer("calls", torch.tensor(2**40))
        self.register_buffer("mask", torch.rand(7) > 0.2)
        self.register_buffer("shift", torch.randint(8, (5,)) / 8)
        self.label = torch.initial_seed()

    def get_extra_state(self):
        return {"label": self.label}

    def set_extra_state(self, state):
        self.label = state["label"]

    def forward(self, tokens):
        self.calls += 1
        hidden = self.frozen(self.up(self.embedding(tokens)).tanh()) * self.mask
        logits = self.head(self.down(hidden) * self.gain + self.shift.to(hidden.dtype))
        return nn.functional.cross_entropy(logits.float(), (tokens + 3) % 11)


@dataclasses.dataclass
class Run:
    stage: int
    precision: str = "fp32"
    # "configured" takes the optimizer and the schedule from the configuration.
    optimizer: str = "adamw"
    zero: dict = dataclasses.field(default_factory=dict)
    settings: dict = dataclasses.field(default_factory=dict)
    exclude_frozen: bool = False
    # At stage 0 in 16 bits: whether DeepSpeed joins each group's masters, as it does for FusedAdam.
    flat: bool = False
    # Of the DeepSpeed that saves it.
    version: str = "0.19.6"

    def arguments(self, seed, stage=None):
        """For initialize()."""
        torch.manual_seed(seed)
        model = Model()
        config = {
            "train_batch_size": ROWS,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": self.stage if stage is None else stage},
        }
        if self.precision == "fp16":
            config["fp16"] = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}
            # DeepSpeed halves the gradient of a step that doubles the scale. Clipping hides that.
            config["gradient_clipping"] = 0.25
        elif self.precision == "bf16":
            config["bf16"] = {"enabled": True}
        if self.optimizer == "configured":
            config["optimizer"] = {"type": "AdamW", "params": _ADAM | {"torch_adam": True}}
            config["scheduler"] = {"type": "WarmupLR", "params": _WARMUP}
            return {"model": model, "config": config}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.dim() > 1]},
            {"params": [parameter for parameter in trained if parameter.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = {
            "adamw": lambda: torch.optim.AdamW(groups, **_ADAM),
            "amsgrad": lambda: torch.optim.Adam(groups, **_ADAM, amsgrad=True),
            "sgd": lambda: torch.optim.SGD(groups, 0.1, momentum=0.9),
            "rmsprop": lambda: torch.optim.RMSprop(groups, 0.01, eps=1e-3, momentum=0.5),
        }[self.optimizer]()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        return {"model": model, "config": config, "optimizer": optimizer, "lr_scheduler": scheduler}

    def train(self, engine, steps, scale=lambda: 1):
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        for step in steps:
            if step == 1 and self.optimizer == "adamw":
                # Only the checkpoint can tell a continued run of this.
                engine.optimizer.param_groups[0]["weight_decay"] = 0.3
            tokens = torch.randint(11, (2, ROWS // 2), generator=torch.Generator().manual_seed(step))
            overflows = self.precision == "fp16" and step in (2, 3)
            for micro in tokens:
                engine.backward(engine(micro[rank::ranks]) * (1e9 if overflows else scale()))
                engine.step()


_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
RUNS = {
    "stage0": Run(0, optimizer="configured"),
    "stage0_fp16": Run(0, "fp16"),
    "stage0_bf16_flat": Run(0, "bf16", flat=True),
    "stage1_sgd": Run(1, optimizer="sgd"),
    "stage1_bf16": Run(1, "bf16", settings={"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2": Run(2, zero={"round_robin_gradients": True}),
    "stage2_aligned": Run(
        2, zero={"parameter_alignment": True, "round_robin_gradients": True}, version="0.20.4"
    ),
    "stage2_amsgrad": Run(2, optimizer="amsgrad", zero={"elastic_checkpoint": True}),
    "stage2_fp16_offload": Run(2, "fp16", "configured", zero=_OFFLOAD),
    "stage3": Run(3, zero={"sub_group_size": 12}),
    "stage3_rmsprop": Run(3, optimizer="rmsprop", exclude_frozen=True),
    "stage3_bf16_offload": Run(3, "bf16", "configured", zero=_OFFLOAD | {"offload_param": {"device": "cpu"}}),
}
