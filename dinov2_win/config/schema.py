"""Every setting, declared once. Names and defaults are those of the original DINOv2, and `None` stands for `auto`.

Validation, the rules for resuming and the tables in docs/configuration.md are derived from these declarations and from
the sections' docstrings. After an edit, run `python -m dinov2_win.config.reference` to update the tables.
"""

import copy
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from dinov2_win.config.augment_presets import AUGMENT_PRESETS
from dinov2_win.config.declaration import (
    BELOW_ONE,
    FINITE,
    FRACTION,
    NONZERO_FRACTION,
    POSITIVE,
    Bounds,
    OnResume,
    declared_in,
    setting,
    up_to,
)
from dinov2_win.models.architecture import LIMITS, Architecture, HeadShape
from dinov2_win.models.families import FAMILIES, family_named

CONFIG_VERSION = 1
MAX_BATCH_SIZE = 1 << 16
_SIDE = up_to(LIMITS["image_size"])

# The width, the depth and the number of attention heads of each named model size.
ARCHITECTURES = {
    "vit_small": (384, 12, 6),
    "vit_base": (768, 12, 12),
    "vit_large": (1024, 24, 16),
    "vit_giant2": (1536, 40, 24),
}


@dataclass
class Student:
    """The backbone: the Vision Transformer (ViT) that is trained. The teacher has the same shape."""

    arch: str = setting(
        "vit_large",
        "The model's size: about 22, 86, 300 or 1,100 million parameters.",
        choices=tuple(ARCHITECTURES),
    )
    embed_dim: int | None = setting(
        None,
        "The width: how many numbers describe each patch and each image. `auto` follows `arch`.",
        bounds=up_to(LIMITS["embed_dim"]),
    )
    depth: int | None = setting(
        None, "The number of transformer blocks. `auto` follows `arch`.", bounds=up_to(LIMITS["depth"])
    )
    num_heads: int | None = setting(
        None,
        "The number of attention heads, which must divide the width. `auto` follows `arch`.",
        bounds=up_to(LIMITS["num_heads"]),
    )
    patch_size: int = setting(
        16,
        "The side, in pixels, of the squares that an image is cut into. Smaller patches see finer detail and cost "
        "more. It must divide the crop sizes.",
        bounds=up_to(LIMITS["patch_size"]),
    )
    in_chans: int = setting(
        3,
        "The number of channels in the images: 1 for gray, 3 for RGB, or more for multi-band.",
        bounds=up_to(LIMITS["in_chans"]),
    )
    drop_path_rate: float = setting(
        0.3,
        "Stochastic depth, which counters overfitting: the share of crops that skip each attention or feed-forward "
        "layer of the student.",
        bounds=BELOW_ONE,
    )
    drop_path_uniform: bool = setting(
        True, "Whether all blocks use that rate. Otherwise it rises from 0 in the first block to the rate in the last."
    )
    layerscale: float | None = setting(
        1e-5,
        "The initial value of LayerScale, a learned gain on what each layer adds. A small one steadies deep models. "
        "0 or `null` leaves LayerScale out.",
    )
    family: str = setting("dinov2", "The family of the architecture. `--init` sets it.", choices=tuple(FAMILIES))
    pretrained_weights: str = setting(
        "",
        "The weights to start from, as with `--init`. Without them, training starts from random weights.",
        names_weights=True,
    )
    keep_heads: bool = setting(
        False,
        "Whether to start from the heads in those weights too, as with `--keep-heads`. A run's teacher has heads.",
    )
    position_size: int | None = setting(
        None,
        "The side, in pixels, that the position embedding covers. `auto` is the global crop size, unless `adapt` "
        "freezes the embedding, which then stays as it is.",
        bounds=_SIDE,
    )
    ffn_layer: str = setting(
        "mlp",
        "The kind of feed-forward layer in each block. `swiglu` and `swiglufused` both mean the gated kind that "
        "ViT-g uses, and `identity` passes its input through.",
        choices=("mlp", "swiglu", "swiglufused", "identity"),
    )
    qkv_bias: bool = setting(True, "Whether the layer that makes attention's queries, keys and values has a bias.")
    proj_bias: bool = setting(True, "Whether attention's output layer has a bias.")
    ffn_bias: bool = setting(True, "Whether the feed-forward layers have biases.")
    num_register_tokens: int = setting(
        0,
        "The number of registers: extra tokens that the model uses as scratch space, which keeps its patch features "
        "clean. The released `_reg` models have 4.",
        bounds=up_to(LIMITS["num_register_tokens"], least=0),
    )
    interpolate_antialias: bool = setting(
        False, "Whether to antialias when the position embeddings are resized for an image of another size."
    )
    interpolate_offset: float = setting(
        0.1,
        "What that resizing adds to the target's side, in patches, when it computes its scale. The released models "
        "use 0.1, and those with registers 0.",
    )

    rope_base: float | None = setting(
        None,
        "The base of rotary positions, which replace the position embedding. `auto` follows the family: 100 for "
        "DINOv3, and none for DINOv2.",
        bounds=POSITIVE,
    )
    rope_rescale: float = setting(
        2.0,
        "With rotary positions, the most by which the student's coordinates are stretched or shrunk at random, so that "
        "it goes on suiting all image sizes. 1 turns that off.",
        bounds=Bounds("1 or more", lambda factor: factor >= 1),
    )
    norm_eps: float = setting(1e-6, "What LayerNorm adds to the variance. DINOv3's models have 1e-5.", bounds=POSITIVE)
    ffn_width: int | None = setting(
        None,
        "The width of the feed-forward layers. `auto` is four times the model's, or two thirds of that for SwiGLU.",
        bounds=up_to(4 * LIMITS["embed_dim"]),
    )
    key_bias: bool = setting(
        True, "Whether the keys' third of the bias of `qkv_bias` is learned. In DINOv3 it stays 0."
    )
    licenses: list[str] = setting(
        [],
        "The families under whose [licenses](dinov3.md#the-license) the result is. It follows the weights read.",
    )

    def sizes(self) -> tuple[int, int, int]:
        """Return the width, the depth and the number of heads: those of `arch`, unless they are overridden."""
        width, depth, num_heads = ARCHITECTURES[self.arch]
        return self.embed_dim or width, self.depth or depth, self.num_heads or num_heads


@dataclass
class Teacher:
    """The teacher is a moving average of the student. It supplies the student's targets, and is the run's result."""

    momentum_teacher: float = setting(
        0.992,
        "The share of its own weights that the teacher keeps at the first step. The rest comes from the student. "
        "Short runs need a lower value.",
        bounds=FRACTION,
    )
    final_momentum_teacher: float = setting(
        1.0, "That share at the end of the run. It gets there along a cosine.", bounds=FRACTION
    )
    warmup_teacher_temp: float = setting(
        0.04, "The temperature of the teacher's softmax at first. Lower values give sharper targets.", bounds=POSITIVE
    )
    teacher_temp: float = setting(0.07, "That temperature once its warm-up is over.", bounds=POSITIVE)
    warmup_teacher_temp_epochs: float = setting(30, "The epochs over which the temperature moves between the two.")


@dataclass
class Head:
    """A loss and its head: the small network that turns the backbone's features into a score for each prototype."""

    loss_weight: float = setting(1.0, "The weight of this loss in the total.")
    head_n_prototypes: int = setting(
        65536,
        "The number of prototypes: learned directions that act as made-up classes. More cost memory and time.",
        bounds=up_to(1 << 22),
    )
    head_bottleneck_dim: int = setting(
        256, "The width of the head's output, which is compared with each prototype.", bounds=up_to(1 << 16)
    )
    head_nlayers: int = setting(3, "The number of linear layers in the head, before the prototypes.", bounds=up_to(64))
    head_hidden_dim: int = setting(2048, "The width between those layers.", bounds=up_to(1 << 16))

    @property
    def shape(self) -> HeadShape:
        """Return the description from which the head is built."""
        return HeadShape(self.head_n_prototypes, self.head_bottleneck_dim, self.head_nlayers, self.head_hidden_dim)


@dataclass
class Dino(Head):
    """The DINO loss, on whole crops: the student must describe a crop as the teacher describes another of that image.

    Both describe it through a head, a small network that is used for training only.
    """

    koleo_loss_weight: float = setting(
        0.1, "The weight of the KoLeo loss, which pushes the features of a micro-batch's images apart. 0 turns it off."
    )


@dataclass
class Ibot(Head):
    """The iBOT loss, on patches: the student must describe patches that are hidden from it as the teacher does.

    The `head_` settings apply only with `separate_head`.
    """

    mask_sample_probability: float = setting(
        0.5, "The share of the global crops in which patches are hidden.", bounds=FRACTION
    )
    mask_ratio_min_max: list[float] = setting(
        [0.1, 0.5], "The share of such a crop's patches that are hidden.", bounds=FRACTION, min_max=True
    )
    separate_head: bool = setting(False, "Whether this loss has a head of its own, instead of sharing DINO's.")


@dataclass
class Adapt:
    """Training [only a part](adapting.md#large-models-on-small-cards) of the backbone, which needs far less memory."""

    lora_rank: int = setting(
        0,
        "The rank of the adapters on the queries and values of the frozen blocks. 0 means no adapters.",
        bounds=up_to(4096, least=0),
    )
    lora_scale: float = setting(1.0, "A factor on what each adapter adds.", bounds=POSITIVE)
    train_last_blocks: int | str = setting(
        "all",
        "How many of the last blocks are trained in full. The other blocks, the tokens and the positions are frozen. "
        "`all` freezes nothing, but with adapters it means 1.",
        choices=("all",),
    )
    train_patch_embedding: bool | None = setting(
        None, "Whether the first layer is trained all the same. `auto` does so if the number of channels changes."
    )

    @property
    def trains_everything(self) -> bool:
        """Return whether no weight is frozen."""
        return self.train_last_blocks == "all" and not self.lora_rank

    @property
    def reaches_the_input(self) -> bool:
        """Return whether backward goes through all blocks, whichever of them are trained in full."""
        return self.trains_everything or self.lora_rank > 0 or bool(self.train_patch_embedding)


@dataclass
class Distill:
    """[Distillation](adapting.md#distillation): the targets come from a frozen model, usually a larger one."""

    teacher: str = setting(
        "", "The frozen model, as with `--teacher`. Without one, nothing is distilled.", names_weights=True
    )
    loss: str = setting(
        "auto",
        "`dino` learns from that model's heads, as in the paper. `features` regresses its tokens, and needs no heads. "
        "`auto` is `dino` if it has heads.",
        choices=("auto", "dino", "features"),
    )
    projector_lr_mult: float = setting(
        40.0,
        "With `features`, the projectors' learning rate as a multiple of the heads'. Slow projectors leave the "
        "student to imitate the teacher's scale, and its features then lose variety.",
    )


@dataclass
class Gram:
    """[Gram anchoring](adapting.md#gram-anchoring): an image's patches stay as alike as a frozen model finds them."""

    loss_weight: float = setting(0.0, "The weight of this loss in the total. 0 turns it off, and 1 is usual.")
    teacher: str = setting("", "The frozen model. Without one, it is that of `--init`.", names_weights=True)


@dataclass
class Optim:
    """The AdamW optimizer and its schedules. An epoch here is a fixed number of steps, not a pass over the images."""

    epochs: int = setting(
        100,
        "The run's length, unless `train.steps` or `train.passes` gives it. The other `_epochs` settings count as "
        "shares of this one.",
        bounds=up_to(1_000_000),
    )
    warmup_epochs: float = setting(10, "The epochs over which the learning rate rises from 0 to its peak.")
    base_lr: float = setting(0.004, "The peak learning rate for a global batch of 1,024 images.")
    min_lr: float = setting(1e-6, "The learning rate at the end. It falls there from its peak along a cosine.")
    scaling_rule: str = setting(
        "sqrt_wrt_1024",
        "How the peak follows the batch: it is `base_lr` x sqrt(global batch / 1024).",
        choices=("sqrt_wrt_1024",),
    )
    weight_decay: float = setting(0.04, "How strongly the weights are pulled toward 0 at the first step.")
    weight_decay_end: float = setting(0.4, "The weight decay at the end. It gets there along a cosine.")
    clip_grad: float = setting(
        3.0, "The limit on the gradient's norm, for the backbone and each head separately. 0 means no limit."
    )
    freeze_last_layer_epochs: float = setting(
        1, "The first epochs, in which the prototypes stay as they are. This steadies the start."
    )
    freeze_backbone_epochs: float = setting(
        0, "The first epochs, in which the backbone stays as it is while fresh heads catch up with it."
    )
    backbone_lr_mult: float = setting(
        1.0,
        "The backbone's learning rate as a multiple of the heads'. A low one protects pretrained weights. It does not "
        "apply to adapters.",
    )
    patch_embed_lr_mult: float = setting(
        0.2, "A further factor on the learning rate of the first layer, which turns pixels into tokens."
    )
    layerwise_decay: float = setting(
        0.9, "Each block's learning rate as a multiple of the next block's, so that early blocks change least."
    )
    adamw_beta1: float = setting(
        0.9, "The share of its running mean of the gradient that AdamW keeps at each step.", bounds=BELOW_ONE
    )
    adamw_beta2: float = setting(0.999, "The same for its running mean of the squared gradient.", bounds=BELOW_ONE)


@dataclass
class Crops:
    """Each image is seen as two large global crops and several small local ones. The teacher sees only the former."""

    global_crops_size: int = setting(224, "The side, in pixels, that a global crop is resized to.", bounds=_SIDE)
    global_crops_scale: list[float] = setting(
        [0.32, 1.0], "The share of the image's area that a global crop covers.", bounds=NONZERO_FRACTION, min_max=True
    )
    local_crops_size: int = setting(96, "The side, in pixels, that a local crop is resized to.", bounds=_SIDE)
    local_crops_scale: list[float] = setting(
        [0.05, 0.32], "The share of the image's area that a local crop covers.", bounds=NONZERO_FRACTION, min_max=True
    )
    local_crops_number: int = setting(
        8, "The number of local crops of each image. Fewer make a step cheaper.", bounds=up_to(256, least=0)
    )
    blur_probabilities: list[float] = setting(
        [0.0, 0.9, 0.5],
        "The probabilities of blurring the first global crop, the second, and each local one. The released models "
        "were trained with the default, and not with the paper's `[1, 0.1, 0.5]`.",
        bounds=FRACTION,
    )


@dataclass
class Augment:
    """The random changes to each crop, which the model learns to ignore. `auto` follows the preset.

    [Adapting](adapting.md#augmentation) lists each preset's values. Saturation, hue, gray and stains apply only to RGB.
    """

    preset: str = setting(
        "natural",
        "The kind of images. `natural` is the paper's. On the command line, it overrules a file's `augment` section.",
        choices=tuple(AUGMENT_PRESETS),
    )
    horizontal_flip: float | None = setting(None, "The probability of mirroring left and right.", bounds=FRACTION)
    vertical_flip: float | None = setting(None, "The probability of mirroring top and bottom.", bounds=FRACTION)
    quarter_turns: float | None = setting(
        None, "The probability of a turn by 90, 180 or 270 degrees. At 0.75, all four ways are alike.", bounds=FRACTION
    )
    color_jitter: float | None = setting(None, "The probability of the next four changes.", bounds=FRACTION)
    brightness: float | None = setting(None, "The most by which brightness changes, as a share.", bounds=FRACTION)
    contrast: float | None = setting(None, "The same for contrast.", bounds=FRACTION)
    saturation: float | None = setting(None, "The same for saturation.", bounds=FRACTION)
    hue: float | None = setting(
        None,
        "The most by which the color wheel is turned, in full turns.",
        bounds=Bounds("between 0 and 0.5", lambda turns: 0 <= turns <= 0.5),
    )
    grayscale: float | None = setting(None, "The probability of removing all color.", bounds=FRACTION)
    blur: float | None = setting(None, "A factor on `crops.blur_probabilities`.", bounds=FRACTION)
    solarize: float | None = setting(
        None, "The probability of inverting the bright values of the second global crop.", bounds=FRACTION
    )
    stain_jitter: float | None = setting(
        None,
        "The probability of changing the amounts of hematoxylin, eosin and DAB in stained tissue.",
        bounds=FRACTION,
    )
    stain_scale: float | None = setting(None, "The most by which each amount changes, as a share.", bounds=FRACTION)
    stain_shift: float | None = setting(
        None, "The most that is then added or taken away. 0.05 about halves or doubles the light.", bounds=FRACTION
    )

    def strengths(self) -> dict[str, float]:
        """Return every probability and strength by its name: as given, or else as the preset has it."""
        preset = AUGMENT_PRESETS[self.preset]
        given = {name: getattr(self, name) for name in preset}
        return preset | {name: value for name, value in given.items() if value is not None}


@dataclass
class Data:
    """[Which files are used](own-data.md), how they become numbers, and what happens when they cannot be read.

    A resumed run may choose its files in another way, as long as they come out the same.
    """

    include: list[str] = setting([], "Patterns of the only files to use, as with `--include`.", on_resume=OnResume.FREE)
    exclude: list[str] = setting([], "Patterns of files to leave out, as with `--exclude`.", on_resume=OnResume.FREE)
    image_folder: str = setting("", "Where a table's files are, as with `--image-folder`.", on_resume=OnResume.LOCAL)
    file_column: str = setting("", "A table's column of files, as with `--file-column`.", on_resume=OnResume.FREE)
    label_column: str = setting(
        "", "Its column of classes, `folders`, `folders:LEVEL`, or `none`.", on_resume=OnResume.FREE
    )
    task: str = setting(
        "",
        "What the labels are, as with `--task`. Empty means `auto` for `fit` and `describe`, and else classes.",
        choices=("", "auto", "classify", "multilabel", "regress", "segment", "anomaly"),
        on_resume=OnResume.FREE,
    )
    good_class: str = setting("", "The label of the good images, as with `--good-class`.", on_resume=OnResume.FREE)
    split_column: str = setting("", "Its column of splits, or `none` to ignore any splits.", on_resume=OnResume.FREE)
    group_column: str = setting(
        "",
        "Its column of patients or scenes, `folders:LEVEL`, or `none` to join only identical files.",
        on_resume=OnResume.FREE,
    )
    mask_column: str = setting("", "Its column of masks, or `none`.", on_resume=OnResume.FREE)
    skip_masks: bool = setting(
        True, "Whether to look for masks among the images, and leave them out.", on_resume=OnResume.FREE
    )
    val_fraction: float = setting(
        0.2,
        "The share of each class that is held out for validation, where one dataset has to be split.",
        bounds=Bounds("above 0 and below 1", lambda share: 0 < share < 1),
    )
    tile_size: int = setting(
        0,
        "The side, in pixels, of the [tiles](own-data.md#very-large-images) that larger images count as. 0 leaves "
        "them whole.",
        bounds=Bounds("0, or from 8 to 8,192", lambda side: side == 0 or 8 <= side <= 8192),
    )
    min_tile_contrast: float = setting(
        0.04, "A tile whose values span less than this share of the way from black to white is blank.", bounds=FRACTION
    )
    ignore_label: int | None = setting(
        None,
        "The index in segmentation masks whose pixels count in no score. `auto` is 255, unless that is white among "
        "colors or evenly spaced grays. -1 ignores none.",
        bounds=up_to(65535, least=-1),
        on_resume=OnResume.FREE,
    )
    mask_palette: str = setting(
        "auto",
        "What stands for a class in masks whose palettes differ. `auto` stops where both would make sense.",
        choices=("auto", "index", "color"),
        on_resume=OnResume.FREE,
    )
    turn_masks: bool | None = setting(
        None,
        "Whether masks were drawn on a photo's stored pixels, and so must be turned as its EXIF data turns it. `auto` "
        "goes by the masks' shapes.",
        on_resume=OnResume.FREE,
    )
    stack_slices: bool = setting(True, "Whether each slice of a TIFF stack counts as an image, or only the first.")
    mean: list[float] | None = setting(
        None,
        "What is subtracted from each channel, on a scale from 0 to 1. `auto` takes ImageNet's values for RGB, and "
        "measures other images. One number stands for all channels.",
        bounds=FINITE,
    )
    std: list[float] | None = setting(
        None, "What each channel is then divided by. `auto` works as for `mean`.", bounds=POSITIVE
    )
    value_range: list[float] | None = setting(
        None,
        "The values that count as black and white in [16-bit and float images]"
        "(own-data.md#16-bit-float-and-multi-band-images), once or for each channel. `auto` measures them.",
        bounds=FINITE,
    )
    stretch_each_image: bool = setting(
        False, "Whether, without `value_range`, each deep gray or RGB image is stretched to its own range."
    )
    reduce_to: float = setting(
        1.25,
        "[Large images](own-data.md#costly-images) are first reduced to this multiple of the resolution that their "
        "finest random crop needs. 0 leaves them whole.",
        bounds=Bounds("0, or from 1 to 16", lambda margin: margin == 0 or 1 <= margin <= 16),
    )
    cache_gb: float = setting(
        20,
        "The most disk space, in GB, for [decoded images](own-data.md#costly-images). Features may take a quarter as "
        "much again. 0 keeps neither. No result depends on it.",
        bounds=up_to(1_000_000, least=0),
        on_resume=OnResume.LOCAL,
    )
    max_pixels: int = setting(
        150_000_000,
        "Images with more pixels are skipped unread, so that they cannot exhaust the memory.",
        bounds=POSITIVE,
        on_resume=OnResume.FREE,
    )
    max_damaged_fraction: float = setting(
        0.05,
        "The share of unreadable images that is skipped with a warning. More stop the run.",
        bounds=FRACTION,
        on_resume=OnResume.FREE,
    )
    wait_seconds: float = setting(
        60,
        "How long to wait for images, or an output folder, whose network or USB drive has gone away. On several "
        "machines, keep it below `parallel.timeout`.",
        on_resume=OnResume.FREE,
    )


@dataclass
class Train:
    """The run's data, batch, length, speed and files. A rank is one training process, usually one for each GPU."""

    dataset_path: str = setting(
        "",
        "The images to train on, as with `--data`, or a list of several sources. They may move to another place, but "
        "must stay the same.",
        on_resume=OnResume.LOCAL,
    )
    teacher_block_chunks: int = setting(
        0,
        "The original's `student.block_chunks`: the number of groups by which teacher files name the blocks, so that "
        "the original loads them with the same config. 0 gives the released models' names.",
        on_resume=OnResume.FREE,
    )
    output_dir: str = setting(
        "",
        "The run's folder, as with `--output-dir`. Without it, that is `runs/<config>-<data folder>`.",
        on_resume=OnResume.LOCAL,
    )
    batch_size_per_gpu: int = setting(
        64,
        "The micro-batch: the images that KoLeo compares and that masks are spread over, as on one card of the "
        "original. It need not fit in memory. As an exception, it may shrink on resume.",
        bounds=up_to(MAX_BATCH_SIZE),
    )
    global_batch_size: int | None = setting(
        None,
        "The images in each step, over all ranks: a multiple of the micro-batch. `auto` is one micro-batch for each "
        "rank.",
        bounds=up_to(1 << 20),
    )
    OFFICIAL_EPOCH_LENGTH: int = setting(
        1250, "The steps in one of `optim.epochs`, whatever the size of the dataset.", bounds=up_to(10_000_000)
    )
    steps: int | None = setting(
        None,
        "The run's length in steps, as with `--steps`. `auto` leaves it to `passes`, or else to `optim.epochs`.",
        bounds=up_to(100_000_000),
    )
    passes: float | None = setting(None, "The run's length as the number of times each image is seen.", bounds=POSITIVE)
    steps_min_max: list[int] = setting(
        [1, 10_000_000], "The limits on the number of steps that `passes` gives.", bounds=POSITIVE, min_max=True
    )
    seed: int = setting(0, "The seed of the initial weights, the order of the images, the crops and the masks.")
    centering: str = setting(
        "centering",
        "What keeps the teacher from giving all images the same prototype. `centering` subtracts a running mean of its "
        "scores, and `sinkhorn_knopp` spreads each batch evenly over the prototypes.",
        choices=("centering", "sinkhorn_knopp"),
    )
    method: str = setting(
        "auto", "What is learned: `dinov2`, `supervised`, or `distillation`, which `auto` is with `--teacher`."
    )
    precision: str = setting(
        "auto",
        "The number format of the computation. The 16-bit ones are faster on a GPU and need less memory, and `fp16` "
        "comes with loss scaling. `auto` is `fp16` on cards with tensor cores, and otherwise `fp32`. A resumed run "
        "keeps what it had.",
        choices=("auto", "bf16", "fp16", "fp32"),
        on_resume=OnResume.FREE,
    )
    attention: str = setting(
        "auto",
        "What computes attention: PyTorch for each crop size (`sdpa`), PyTorch for all at once (`packed`), or "
        "xFormers. On a GPU, `auto` takes `packed`, unless another measures faster.",
        choices=("auto", "sdpa", "packed", "xformers"),
        on_resume=OnResume.LOCAL,
    )
    activation_checkpointing: bool | None = setting(
        None,
        "Whether to recompute intermediate results instead of storing them, which saves memory and costs time. `auto` "
        "does so in as many blocks as the run needs to fit.",
        on_resume=OnResume.FREE,
    )
    images_per_forward: int | None = setting(
        None,
        "The most images that go through the model at a time: several micro-batches, or a part of one. It changes "
        "memory and speed, but the result only by rounding. `auto` follows the free memory.",
        bounds=POSITIVE,
        on_resume=OnResume.FREE,
    )
    compile: bool | None = setting(
        None,
        "Whether `torch.compile` fuses the work between the matrix products, which delays the start to speed up the "
        "steps. `auto` does so for long runs on a GPU where it works.",
        on_resume=OnResume.LOCAL,
    )
    fp16_accumulation: bool = setting(
        False,
        "Whether the blocks' products [keep their sums in fp16](several-gpus.md#fp16-accumulation), except for the "
        "weights' gradients. That is faster on GeForce cards, and less exact.",
        on_resume=OnResume.FREE,
    )
    num_workers: int | None = setting(
        None,
        "The processes that read and crop images for each rank. With 0, the rank does that itself. `auto` follows the "
        "machine.",
        bounds=up_to(256, least=0),
        on_resume=OnResume.LOCAL,
    )
    checkpoint_every: int = setting(
        3750,
        "The steps between checkpoints, from which a run can resume. One is also saved every 15 minutes, and at the "
        "end.",
        on_resume=OnResume.FREE,
    )
    keep_checkpoints: int = setting(
        3,
        "How many of the newest checkpoints are kept.",
        bounds=Bounds("at least 2, so that a damaged checkpoint has a fallback", lambda count: count >= 2),
        on_resume=OnResume.FREE,
    )
    wandb_project: str = setting(
        "", "The Weights & Biases project to log to, besides the run's folder.", on_resume=OnResume.LOCAL
    )
    mlflow_experiment: str = setting("", "The MLflow experiment to log to.", on_resume=OnResume.LOCAL)
    log_every: int = setting(10, "The steps between lines of metrics.", bounds=POSITIVE, on_resume=OnResume.FREE)


@dataclass
class Evaluation:
    """How features are scored. The k-NN score labels each validation image by the training images most like it."""

    dataset_path: str = setting(
        "", "The labeled images that are scored during training, as with `--val-data`.", on_resume=OnResume.LOCAL
    )
    masks_path: str = setting(
        "", "The segmentation masks of those images, as with `--val-masks`.", on_resume=OnResume.LOCAL
    )
    best_by: str = setting(
        "auto",
        "The score that chooses the best teacher. `auto` is `knn`, or `miou` if the images have masks and no classes.",
        choices=("auto", "knn", "miou"),
        on_resume=OnResume.FREE,
    )
    knn_every: int | None = setting(
        None,
        "The steps between k-NN scores. `auto` is a tenth of the run, from 100 to 5,000, and 0 means never.",
        on_resume=OnResume.FREE,
    )
    max_images: int = setting(
        20_000,
        "The most voters, and the most validation images, of a score during training. The verdict uses them all.",
        bounds=POSITIVE,
        on_resume=OnResume.FREE,
    )
    image_size: int | None = setting(
        None,
        "The side, in pixels, at which images are evaluated. `auto` is 224, or the global crop size if smaller.",
        bounds=_SIDE,
        on_resume=OnResume.FREE,
    )
    crop_fraction: float | None = setting(
        None,
        "The share of an image's short side that the central crop covers. `auto` is 0.875, or 1 for a model trained "
        "below 224 pixels.",
        bounds=NONZERO_FRACTION,
        on_resume=OnResume.FREE,
    )
    squeeze: bool | None = setting(
        None,
        "Whether a whole image is squeezed into the square, in place of its central crop. `auto` follows the weights, "
        "but `fit` squeezes unless `crop_fraction` is given.",
        on_resume=OnResume.FREE,
    )
    eval_period_iterations: int = setting(
        12500,
        "The steps between the copies of the teacher that are kept in `eval/`. 0 keeps none.",
        on_resume=OnResume.FREE,
    )


@dataclass
class Parallel:
    """How [several GPUs](several-gpus.md) share the work. These settings change the result only by rounding."""

    strategy: str = setting(
        "auto",
        "With `ddp`, every card holds the whole model. With `fsdp`, the cards divide the weights and the optimizer's "
        "state, and with `fsdp_heads` only those of the heads, which suits a slow link. `fsdp_full` saves the most "
        "memory, for the most traffic. `auto` takes the fastest that fits.",
        choices=("auto", "ddp", "fsdp_heads", "fsdp", "fsdp_full"),
        on_resume=OnResume.FREE,
    )
    backend: str = setting(
        "auto",
        "How ranks exchange tensors: through NVIDIA's library (`nccl`, on Linux), shared memory (`shm`) or sockets "
        "(`gloo`).",
        choices=("auto", "nccl", "shm", "gloo"),
        on_resume=OnResume.FREE,
    )
    balance: bool = setting(
        True, "Whether faster cards take more of a step's micro-batches than slower ones.", on_resume=OnResume.FREE
    )
    stream_signals: bool | None = setting(
        None,
        "Whether, with `shm`, the GPUs tell each other that data is ready without going through the CPU. `auto` is "
        "off on Windows.",
        on_resume=OnResume.LOCAL,
    )
    timeout: float = setting(
        600, "The seconds without progress after which a run counts as hung.", bounds=POSITIVE, on_resume=OnResume.LOCAL
    )


@dataclass
class Config:
    """The settings as the user asked for them. `resolve` fixes the size of a step and the length of the run."""

    version: int = setting(CONFIG_VERSION, "The version of the config file's format.", on_resume=OnResume.FREE)
    student: Student = field(default_factory=Student)
    teacher: Teacher = field(default_factory=Teacher)
    dino: Dino = field(default_factory=Dino)
    ibot: Ibot = field(default_factory=Ibot)
    adapt: Adapt = field(default_factory=Adapt)
    distill: Distill = field(default_factory=Distill)
    gram: Gram = field(default_factory=Gram)
    optim: Optim = field(default_factory=Optim)
    crops: Crops = field(default_factory=Crops)
    augment: Augment = field(default_factory=Augment)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    evaluation: Evaluation = field(default_factory=Evaluation)
    parallel: Parallel = field(default_factory=Parallel)

    @property
    def architecture(self) -> Architecture:
        """Return the description from which the backbone is built."""
        student = self.student
        embed_dim, depth, num_heads = student.sizes()
        return Architecture(
            embed_dim=embed_dim,
            depth=depth,
            num_heads=num_heads,
            patch_size=student.patch_size,
            image_size=student.position_size or self.crops.global_crops_size,
            in_chans=student.in_chans,
            ffn_layer=student.ffn_layer.removesuffix("fused"),
            layerscale=student.layerscale or None,
            qkv_bias=student.qkv_bias,
            proj_bias=student.proj_bias,
            ffn_bias=student.ffn_bias,
            num_register_tokens=student.num_register_tokens,
            interpolate_offset=student.interpolate_offset,
            interpolate_antialias=student.interpolate_antialias,
            family=student.family,
            rope_base=student.rope_base or family_named(student.family).rope_base,
            norm_eps=student.norm_eps,
            ffn_width=student.ffn_width,
            key_bias=student.key_bias,
        )

    @property
    def method_name(self) -> str:
        """Return the name under which the method is registered."""
        usual = "distillation" if self.distill.teacher else "dinov2"
        name = usual if self.train.method == "auto" else self.train.method
        return "gram" if name == "dinov2" and self.gram.loss_weight else name

    @property
    def weights_to_read(self) -> list[str]:
        """Return the names of all the weights that a new run needs."""
        return [name for key in WEIGHTS_KEYS if (name := attrgetter(key)(self))]

    @property
    def head_shapes(self) -> dict[str, HeadShape]:
        """Return the shapes of the student's one or two heads, by their sections."""
        has_ibot_head = self.ibot.separate_head and self.ibot.loss_weight > 0
        return {"dino": self.dino.shape, "ibot": self.ibot.shape} if has_ibot_head else {"dino": self.dino.shape}

    @property
    def patch_head(self) -> Head:
        """Return the settings of the head that scores patches."""
        return self.ibot if self.ibot.separate_head else self.dino

    @property
    def first_trained_block(self) -> int:
        """Return the number of blocks before those that are trained in full."""
        if self.adapt.trains_everything:
            return 0
        count = self.adapt.train_last_blocks
        return max(self.architecture.depth - (count if isinstance(count, int) else 1), 0)


DECLARATIONS = dict(declared_in(Config))
WEIGHTS_KEYS = tuple(key for key, declaration in DECLARATIONS.items() if declaration.names_weights)


def defaults() -> dict[str, Any]:
    """Return every setting's default, by dotted key."""
    return flatten(Config())


def flatten(config: Config) -> dict[str, Any]:
    """Return a copy of every value in `config`, by dotted key."""
    return {key: copy.copy(attrgetter(key)(config)) for key in DECLARATIONS}


def keys_with(*policies: OnResume) -> frozenset[str]:
    """Return the dotted keys of the settings that have one of these resume policies."""
    return frozenset(key for key, declaration in DECLARATIONS.items() if declaration.on_resume in policies)
