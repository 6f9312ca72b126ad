"""Measure collectives, loading, the training step, memory and scaling on this machine, side by side."""

import json
import sys
from pathlib import Path

from dinov2_win.cli import launching
from dinov2_win.cli.parsing import Parser, command, positive, read_layers
from dinov2_win.config import build_config
from dinov2_win.config.loading import preset_name
from dinov2_win.config.validation import check_image_settings
from dinov2_win.diagnostics.machine import describe_machine
from dinov2_win.diagnostics.measurement import format_table
from dinov2_win.diagnostics.suite import DEFAULT_SECTIONS, SECTIONS, Suite, as_projections
from dinov2_win.errors import UserError
from dinov2_win.system import files, gpus, outputs

JSON_VERSION = 1


def _holds_figures(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and list(content)[:2] == ["version", "machine"]


_FIGURES = outputs.Kind("a benchmark's figures", _holds_figures, "Choose another --json.")


def build_parser() -> Parser:
    """Declare the command's flags."""
    parser = Parser("benchmark", __doc__)
    parser.add_settings("the model to measure (default: vits14)")
    add = parser.add_argument
    add("--json", default="benchmark.json", metavar="FILE", help="where to write the figures (default: benchmark.json)")
    add("--only", action="append", choices=list(SECTIONS), help="may be repeated (default: all but dry_run and index)")
    add("--rounds", type=positive, metavar="N", help="timings behind each median (default: 3, on a GPU 15)")
    launching.add_device_options(parser)
    parser.set_defaults(config="vits14")
    return parser


@command
def main(argv: list[str]) -> None:
    """Measure each section, print it, and add it to the JSON file."""
    args = build_parser().parse_intermixed_args(argv)
    from_file, from_cli = read_layers(args)
    json_path = files.writable_file(args.json, (".json",))
    outputs.check_replaceable(json_path, _FIGURES)
    config = build_config(from_file, from_cli)
    check_image_settings(config)
    if preset_name(args.config) == "distill" and not config.distill.teacher:
        raise UserError("Distillation needs a model to learn from. Add one, such as distill.teacher=dinov2_vitb14.")

    ranks = max(2, launching.launch_options(args, config).ranks)
    device = args.device
    if device == "auto":
        device = "cuda" if gpus.visible_gpu_count() else "cpu"
    default_rounds = 15 if device == "cuda" else 3

    settings = " ".join([args.config, *args.overrides])
    machine = describe_machine() | {"Measured on": f"{device}, with {settings}"}
    for heading, text in machine.items():
        print(f"{heading}: {text}")

    is_simulated = device == "cuda" and any(gpus.is_simulated(gpu.name) for gpu in gpus.find_gpus())
    if is_simulated:
        print("These cards are simulated. Their times are projections, and not measurements of a GPU.")

    results: dict[str, object] = {"version": JSON_VERSION, "machine": machine, "simulated": is_simulated}
    with outputs.claimed(json_path, _FIGURES), files.scratch_folder() as scratch:
        suite = Suite(config, from_cli, device, ranks, rounds=args.rounds or default_rounds, scratch=Path(scratch))
        for name in args.only or DEFAULT_SECTIONS:
            rows = SECTIONS[name](suite)
            if is_simulated:
                rows = as_projections(name, rows)
            print(format_table(name, rows))
            results[name] = [row._asdict() for row in rows]
            files.write_atomically(json_path, json.dumps(results, indent=2))  # kept even if a later section fails
    print(f"Wrote {files.plain(json_path)}.")


if __name__ == "__main__":
    sys.exit(main())
