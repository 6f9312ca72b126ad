"""Measure collectives, loading, the training step, memory and scaling on this machine, side by side."""

import json
import sys
from pathlib import Path

from dinov2_win.cli import launching
from dinov2_win.cli.parsing import Parser, command, positive, read_layers
from dinov2_win.config import build_config
from dinov2_win.config.validation import check_image_settings
from dinov2_win.diagnostics.diagnosis import machine
from dinov2_win.diagnostics.rows import table
from dinov2_win.diagnostics.suite import SECTIONS, USUAL, Suite
from dinov2_win.system import files, gpus

VERSION = 1


def build_parser() -> Parser:
    parser = Parser("benchmark", __doc__)
    parser.add_settings("the model to measure (default: vits14)")
    add = parser.add_argument
    add("--json", default="benchmark.json", metavar="FILE", help="where to write the figures (default: benchmark.json)")
    add("--only", action="append", choices=SECTIONS, help="may be repeated (default: all but dry_run and index)")
    add("--rounds", type=positive, metavar="N", help="timings behind each median (default: 3, on a GPU 15)")
    launching.add_device_options(parser)
    parser.set_defaults(config="vits14")
    return parser


@command
def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    layers, path = read_layers(args), files.writable_file(args.json, (".json",))
    config = build_config(*layers)
    check_image_settings(config)
    ranks = max(2, launching.launch_options(args, config).ranks)
    device = args.device if args.device != "auto" else "cuda" if gpus.visible_gpu_count() else "cpu"
    about = machine() | {"Measured on": f"{device}, with {' '.join([args.config, *args.overrides])}"}
    print("\n".join(f"{name}: {value}" for name, value in about.items()))
    sections = {}
    with files.scratch_folder() as scratch:
        suite = Suite(layers, device, ranks, args.rounds or (15 if device == "cuda" else 3), Path(scratch))
        for name in args.only or USUAL:
            rows = getattr(suite, name)()
            print(table(name, rows))
            sections[name] = [row._asdict() for row in rows]
            files.write_atomically(path, json.dumps({"version": VERSION, "machine": about} | sections, indent=2))
    print(f"Wrote {files.plain(path)}.")


if __name__ == "__main__":
    sys.exit(main())
