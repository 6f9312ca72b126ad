"""Label new images, or write their masks, with the model that `evaluate` has left in its folder."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.cli import launching
from dinov2_win.cli.data_flags import add_data_options, add_dataset, data_settings
from dinov2_win.cli.parsing import Parser, command, read_given, up_to
from dinov2_win.config.schema import MAX_BATCH_SIZE
from dinov2_win.data.datasets.specs import check_output_is_not_a_source, locate
from dinov2_win.errors import UserError
from dinov2_win.evaluation.options import PredictOptions
from dinov2_win.evaluation.output_kinds import PREDICTIONS, PREDICTIONS_FILE
from dinov2_win.evaluation.results import locate_predictor
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import files, outputs

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext


@command
def main(argv: list[str]) -> None:
    """Run the command line `argv`."""
    args = build_parser().parse_intermixed_args(argv)
    config, given = read_given(args, data_settings(args))
    options = PredictOptions(
        model=args.model, data=args.data, output=args.output, batch_size=args.batch_size, config=config, given=given
    )
    predict(options, launching.launch_options(args, config))


def predict(options: PredictOptions, launch_options: Launch) -> None:
    """Check the input, and predict on the ranks that `launch_options` describes."""
    locate(options.data)
    check_output_is_not_a_source(options.output, options.data)
    output = files.full_path(options.output)
    if output.suffix.lower() in (".xlsx", ".json", ".txt", ".npz", ".png"):
        raise UserError(f"--output takes a .csv file or a folder, and not {options.output}.")
    table = output if output.suffix.lower() == ".csv" else output / PREDICTIONS_FILE
    outputs.check_replaceable(table, PREDICTIONS)
    launch(_predict_on_rank, options, locate_predictor(options.model), table, options=launch_options)


def _predict_on_rank(dist_ctx: "DistContext", options: PredictOptions, model_path: Path, table: Path) -> None:
    # These import torch, which only the ranks need.
    from dinov2_win.evaluation.prediction import write_predictions
    from dinov2_win.evaluation.setup import within_free_memory

    with within_free_memory(dist_ctx):
        write_predictions(dist_ctx, options, model_path, table)


def build_parser() -> Parser:
    """Describe the command line."""
    parser = Parser("predict", __doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="an evaluation's --output-dir, or a predictor file from it")
    add_dataset(parser, "--data", required=True, help="the images, in all splits")
    add("--output", required=True, metavar="FILE.csv|DIR", help="the table of labels, or the folder for the masks")
    add("--batch-size", type=up_to(MAX_BATCH_SIZE), metavar="N", help="images at a time on each card (default: 64)")
    parser.add_settings("a YAML file with `data` settings")
    add_data_options(parser)
    launching.add_device_options(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
