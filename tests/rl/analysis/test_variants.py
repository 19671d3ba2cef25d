import dataclasses

import cloudpickle

from rachel.rl.analysis import variants


def test_serialized_dataclass_keeps_missing_defaults():
    state_class = dataclasses.make_dataclass("State", ["score"])
    restored, _ = cloudpickle.loads(variants.serialize_env(state_class, {}))
    assert dataclasses.fields(restored)[0].default_factory is dataclasses.MISSING
