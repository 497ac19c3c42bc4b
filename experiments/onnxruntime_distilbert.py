"""DistilBERT on SST-2 in a default ONNX Runtime session: accuracy, and speed beside the runtime's quantizer.

python experiments/onnxruntime_distilbert.py TRAIN.tsv --check DEV.tsv --time
"""

import argparse
import tempfile

from contests import exports, peers
from contests.networks import DISTILBERT, float_onnx, sentences

import qjax

CALIBRATION_ROWS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help=f"a table of sentences, of which {CALIBRATION_ROWS} are used")
    parser.add_argument("--check", metavar="TABLE", help="score the files on these sentences")
    parser.add_argument("--limit", type=int, help="use at most this many rows of each table")
    parser.add_argument("--time", action="store_true", help="time the files beside that of quantize_dynamic")
    parser.add_argument("--rounds", type=int, default=15, help="how often to time each file")
    arguments = parser.parse_args()

    model = qjax.load(DISTILBERT)
    count = min(arguments.limit or CALIBRATION_ROWS, CALIBRATION_ROWS)
    calibration = qjax.data.load(arguments.calibration, inputs=model, tokenizer=DISTILBERT, limit=count)
    recipe = qjax.Recipe.preset("transformer-w8a8", target="onnxruntime")
    integer = qjax.lower(qjax.quantize(model, recipe, calibration))
    with tempfile.TemporaryDirectory() as folder:
        files = exports.save_both(integer, folder)
        if arguments.check:
            data = qjax.data.load(arguments.check, inputs=model, tokenizer=DISTILBERT, limit=arguments.limit)
            exports.compare_results(integer, files, data)
        if arguments.time:
            files["quantize_dynamic"] = peers.quantize_dynamic(float_onnx(model, folder))
            exports.compare_speed(files, sentences(), arguments.rounds)


if __name__ == "__main__":
    main()
