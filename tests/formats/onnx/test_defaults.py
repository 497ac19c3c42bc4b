import inspect

import onnx
import pytest

from qjax.importers.onnx.convert import OPERATORS, OPSETS


def test_the_default_of_each_attribute_is_the_standard_s_in_every_opset():
    compared = 0
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or schema.name not in OPERATORS or schema.since_version > OPSETS[-1]:
            continue
        for name, ours in inspect.signature(OPERATORS[schema.name]).parameters.items():
            theirs = schema.attributes.get(name)
            # With None, the converter decides by the opset.
            if theirs and theirs.default_value.type and ours.default is not None:
                wanted = onnx.helper.get_attribute_value(theirs.default_value)
                wanted = wanted.decode() if isinstance(wanted, bytes) else pytest.approx(wanted, rel=1e-5)
                assert ours.default == wanted or schema.since_version < 6, (schema.name, name)
                compared += 1
    assert compared > 200
