"""A sample sees every update that a trainer makes, and a checksum names the result."""

import pytest

torch = pytest.importorskip("torch")

from shmcache.integrations._common.live_weights import LiveWeights, checksum  # noqa: E402

EXPERTS = 128


def parameter(*shape):
    return torch.nn.Parameter(torch.zeros(*shape), requires_grad=False)


@pytest.fixture
def model():
    """It has as many parameters as a large mixture of experts, which leaves each few samples."""
    model = torch.nn.ModuleList(torch.nn.Module() for _ in range(400))
    for layer in model:
        layer.weight = parameter(64, 64)
    model[5].experts = parameter(EXPERTS, 16, 16)
    model[6].register_buffer("scale", torch.ones(1))
    model[6].register_buffer("scratch", torch.ones(1), persistent=False)
    return model


UPDATES = {
    "a write that torch does not count": lambda model: model[9].weight.data.add_(0.1),
    "one element": lambda model: model[9].weight[3, 4].fill_(1),
    "a tenth of the rows": lambda model: model[9].weight.data[20:27].fill_(0.1),
    "other memory": lambda model: setattr(model[9].weight, "data", torch.ones(64, 64)),
    "a new parameter": lambda model: setattr(model[9], "bias", parameter(3)),
    "a removed module": lambda model: model.pop(9),
    "a buffer": lambda model: model[6].scale.data.fill_(2),
    "a new buffer": lambda model: setattr(model[6], "scale", torch.zeros(1)),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_sample_sees_the_update_until_a_checksum_has_named_it(model, update):
    live = LiveWeights([model])
    before = live.checksum()
    model[6].scratch.add_(1)
    assert live.sample().matches()
    update(model)
    assert not live.sample().matches()
    assert live.checksum() != before
    assert live.sample().matches()


def test_a_sample_sees_an_update_of_any_one_expert(model):
    live = LiveWeights([model])
    live.checksum()
    for expert in model[5].experts.data:
        expert.fill_(0.1)
        assert not live.sample().matches()
        expert.zero_()
    assert live.sample().matches()


def test_a_checksum_covers_each_bit_the_order_and_the_shape():
    rows = torch.arange(35, dtype=torch.bfloat16).reshape(5, 7)
    nudged = rows.clone()
    nudged.view(torch.int16)[4, 6] ^= 1
    others = [[rows], [nudged], [rows.flip(0)], [rows.reshape(7, 5)], [rows[:2], rows[2:]]]
    assert len(set(map(checksum, others))) == len(others)
    assert checksum([rows.clone()]) == checksum([rows])
