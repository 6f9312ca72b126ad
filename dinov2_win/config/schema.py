"""Every setting, with the original's names and defaults. `None` stands for `auto`; docs/configuration.md explains."""

from dataclasses import dataclass, field

CONFIG_VERSION = 1

# arch: (width, depth, heads)
ARCHITECTURES = {
    "vit_small": (384, 12, 6),
    "vit_base": (768, 12, 12),
    "vit_large": (1024, 24, 16),
    "vit_giant2": (1536, 40, 24),
}


@dataclass
class Head:
    loss_weight: float = 1.0
    head_n_prototypes: int = 65536
    head_bottleneck_dim: int = 256
    head_nlayers: int = 3
    head_hidden_dim: int = 2048


@dataclass
class Dino(Head):
    koleo_loss_weight: float = 0.1


@dataclass
class Ibot(Head):
    mask_sample_probability: float = 0.5
    mask_ratio_min_max: list[float] = field(default_factory=lambda: [0.1, 0.5])
    separate_head: bool = False


@dataclass
class Student:
    arch: str = "vit_large"
    embed_dim: int | None = None
    depth: int | None = None
    num_heads: int | None = None
    patch_size: int = 16
    in_chans: int = 3
    drop_path_rate: float = 0.3
    drop_path_uniform: bool = True
    layerscale: float | None = 1e-5
    pretrained_weights: str = ""
    ffn_layer: str = "mlp"
    qkv_bias: bool = True
    proj_bias: bool = True
    ffn_bias: bool = True
    num_register_tokens: int = 0
    interpolate_antialias: bool = False
    interpolate_offset: float = 0.1

    def sizes(self) -> tuple[int, int, int]:
        """Width, depth and head count: those of `arch`, unless overridden."""
        width, depth, heads = ARCHITECTURES[self.arch]
        return self.embed_dim or width, self.depth or depth, self.num_heads or heads


@dataclass
class Teacher:
    momentum_teacher: float = 0.992
    final_momentum_teacher: float = 1.0
    warmup_teacher_temp: float = 0.04
    teacher_temp: float = 0.07
    warmup_teacher_temp_epochs: float = 30


@dataclass
class Optim:
    epochs: int = 100
    warmup_epochs: float = 10
    base_lr: float = 0.004
    min_lr: float = 1e-6
    scaling_rule: str = "sqrt_wrt_1024"
    weight_decay: float = 0.04
    weight_decay_end: float = 0.4
    clip_grad: float = 3.0
    freeze_last_layer_epochs: float = 1
    freeze_backbone_epochs: float = 0
    backbone_lr_mult: float = 1.0
    patch_embed_lr_mult: float = 0.2
    layerwise_decay: float = 0.9
    adamw_beta1: float = 0.9
    adamw_beta2: float = 0.999


@dataclass
class Crops:
    global_crops_size: int = 224
    global_crops_scale: list[float] = field(default_factory=lambda: [0.32, 1.0])
    local_crops_size: int = 96
    local_crops_scale: list[float] = field(default_factory=lambda: [0.05, 0.32])
    local_crops_number: int = 8
    # First global, second global, locals. The released models were trained with these, not with the paper's.
    blur_probabilities: list[float] = field(default_factory=lambda: [0.0, 0.9, 0.5])


@dataclass
class Data:
    mean: list[float] | None = None
    std: list[float] | None = None
    value_range: list[float] | None = None
    max_pixels: int = 120_000_000
    max_damaged_fraction: float = 0.05
    wait_seconds: float = 60


@dataclass
class Train:
    dataset_path: str = ""
    output_dir: str = ""
    batch_size_per_gpu: int = 64
    global_batch_size: int | None = None
    OFFICIAL_EPOCH_LENGTH: int = 1250
    steps: int | None = None
    passes: float | None = None
    steps_min_max: list[int] = field(default_factory=lambda: [1, 10_000_000])
    seed: int = 0
    centering: str = "centering"
    precision: str = "auto"
    attention: str = "auto"
    activation_checkpointing: bool | None = None
    compile: bool | None = None
    num_workers: int | None = None
    checkpoint_every: int = 3750
    keep_checkpoints: int = 3
    log_every: int = 10


@dataclass
class Evaluation:
    dataset_path: str = ""
    knn_every: int | None = None
    max_images: int = 20_000
    image_size: int | None = None
    crop_fraction: float | None = None
    eval_period_iterations: int = 12500


@dataclass
class Parallel:
    strategy: str = "auto"
    backend: str = "auto"
    balance: bool = True
    stream_signals: bool | None = None
    timeout: float = 600


@dataclass
class Config:
    version: int = CONFIG_VERSION
    student: Student = field(default_factory=Student)
    teacher: Teacher = field(default_factory=Teacher)
    dino: Dino = field(default_factory=Dino)
    ibot: Ibot = field(default_factory=Ibot)
    optim: Optim = field(default_factory=Optim)
    crops: Crops = field(default_factory=Crops)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    evaluation: Evaluation = field(default_factory=Evaluation)
    parallel: Parallel = field(default_factory=Parallel)

    @property
    def global_batch(self) -> int:
        return self.train.global_batch_size or self.train.batch_size_per_gpu

    @property
    def micro_batches(self) -> int:
        return self.global_batch // self.train.batch_size_per_gpu

    @property
    def total_steps(self) -> int:
        return self.train.steps or self.optim.epochs * self.train.OFFICIAL_EPOCH_LENGTH
