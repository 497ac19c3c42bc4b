"""Ranks the layers of ResNet-18 by what 4-bit weights cost in each alone.

python experiments/resnet18_sensitivity.py FOLDER_OF_IMAGENET_IMAGES
"""

import argparse

import qjax
from qjax.importers.hub import preprocessing

MODEL = "hf:timm/resnet18.a1_in1k"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a folder of images; labels are not needed")
    parser.add_argument("--count", type=int, default=64, help="how many to use, evenly spread")
    arguments = parser.parse_args()

    images = qjax.data.load(arguments.images, preprocess=preprocessing(MODEL) | {"crop_pct": None})
    sample = images[:: max(len(images) // arguments.count, 1)][: arguments.count]
    recipe = qjax.Recipe(weights="int4", activations=None, edge_bits=8, ranges="static")
    diagnosis = qjax.diagnose(qjax.quantize(qjax.load(MODEL), recipe), sample)
    print(f"Output SQNR (dB) and agreement with float, on {diagnosis.examples} images")
    print(diagnosis.layers.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
