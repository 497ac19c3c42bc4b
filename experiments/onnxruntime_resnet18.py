"""ResNet-18 at W8A8 in a default ONNX Runtime session: equal bits, and speed beside the runtime's quantizer.

python experiments/onnxruntime_resnet18.py CALIBRATION_IMAGES --check EVALUATION_IMAGES --time
"""

import tempfile

from contests import exports, peers
from contests.networks import RESNET18, float_onnx

import qjax
from qjax.batching.batches import Batches
from qjax.importers.hub import preprocessing


def images(folder: str, **options: int | None) -> qjax.data.Dataset:
    return qjax.data.load(folder, preprocess=preprocessing(RESNET18) | {"crop_pct": None}, **options)


def main() -> None:
    parser = exports.argument_parser(__doc__, "a folder of images")
    parser.add_argument("--check", metavar="FOLDER", help="count mismatches on these images")
    parser.add_argument("--time", action="store_true", help="time the files beside that of quantize_static")
    arguments = parser.parse_args()
    model = qjax.load(RESNET18)
    calibration = images(arguments.calibration, limit=exports.calibration_count(arguments.limit))
    sim = qjax.quantize(model, qjax.Recipe(target="onnxruntime"), calibration)
    integer = qjax.lower(sim)
    with tempfile.TemporaryDirectory() as folder:
        files = exports.save_both(integer, folder)
        if arguments.check:
            exports.compare_results(integer, files, images(arguments.check, limit=arguments.limit), sim)
        if arguments.time:
            name = model.inputs[0]
            sample = next(iter(Batches(model.graph, calibration, batch_size=16))).inputs[name]
            files["quantize_static"] = peers.quantize_static(float_onnx(model, folder), [{name: sample}])
            for size in (1, 16):
                exports.compare_speed(files, {name: sample[:size]}, arguments.rounds)


if __name__ == "__main__":
    main()
