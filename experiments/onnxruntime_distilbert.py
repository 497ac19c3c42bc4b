"""DistilBERT on SST-2 in a default ONNX Runtime session: accuracy, and speed beside the runtime's quantizer.

python experiments/onnxruntime_distilbert.py TRAIN.tsv --check DEV.tsv --time
"""

import tempfile
from functools import partial

from contests import exports, peers
from contests.networks import DISTILBERT, float_onnx, sentences

import qjax


def main() -> None:
    parser = exports.argument_parser(__doc__, "a table of sentences")
    parser.add_argument("--check", metavar="TABLE", help="score the files on these sentences")
    parser.add_argument("--time", action="store_true", help="time the files beside that of quantize_dynamic")
    arguments = parser.parse_args()
    model = qjax.load(DISTILBERT)
    table = partial(qjax.data.load, inputs=model, tokenizer=DISTILBERT)
    calibration = table(arguments.calibration, limit=exports.calibration_count(arguments.limit))
    recipe = qjax.Recipe.preset("transformer-w8a8", target="onnxruntime")
    integer = qjax.lower(qjax.quantize(model, recipe, calibration))
    with tempfile.TemporaryDirectory() as folder:
        files = exports.save_both(integer, folder)
        if arguments.check:
            exports.compare_results(integer, files, table(arguments.check, limit=arguments.limit))
        if arguments.time:
            files["quantize_dynamic"] = peers.quantize_dynamic(float_onnx(model, folder))
            exports.compare_speed(files, sentences(), arguments.rounds)


if __name__ == "__main__":
    main()
