"""A graph with marker values in it, and a tap on everything that simulated parties send."""

import threading
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch_geometric.data import Data

from fedgraph.transport.channel import SERVER, LocalChannel
from fedgraph.transport.wire import decode

NODES = 60
SMALL = ("partition=random", "clients=3", "rounds=2", "model.hidden=4")

_rng = np.random.default_rng(0)
# Far from anything that training computes, so that a match is no accident.
FEATURE_MARKERS = (_rng.uniform(1, 2, NODES) * 2.0**-70).astype(np.float32)
EDGE_MARKERS = (_rng.uniform(1, 2, NODES) * 2.0**-90).astype(np.float32)
LABEL_MARKERS = (_rng.uniform(1, 2, NODES) * 2.0**19).astype(np.float32)


def marked_data():
    """Each node has a marker as its feature 1 and as its label. Edges run both ways."""
    rng = np.random.default_rng(1)
    pairs = np.unique(np.sort(rng.integers(NODES, size=(2, 150)), axis=0), axis=1)
    pairs = pairs[:, pairs[0] != pairs[1]]
    x = rng.standard_normal((NODES, 3)).astype(np.float32)
    x[:, 1] = FEATURE_MARKERS
    part = torch.arange(NODES) % 4
    return Data(
        x=torch.from_numpy(x),
        edge_index=torch.from_numpy(np.hstack([pairs, pairs[::-1]])),
        y=torch.from_numpy(LABEL_MARKERS),
        train_mask=part < 2,
        val_mask=part == 2,
        test_mask=part == 3,
    )


def shown(markers, payloads):
    """How many of the markers stand in the payloads: as float32, as float64, or in decimal text."""
    content = b"\n".join(payloads)
    forms = [(one.tobytes(), np.float64(one).tobytes(), repr(float(one)).encode()) for one in markers]
    return sum(any(form in content for form in of_one) for of_one in forms)


class Sent(NamedTuple):
    sender: str
    to: str
    kind: str
    payload: bytes


@contextmanager
def tapped():
    """Records, apart from any gate, the payloads that leave clients: their calls and their replies."""
    sent, lock, call = [], threading.Lock(), LocalChannel.call

    def recording(channel, to, payload):
        kind = "round" if channel.sender == SERVER else decode(payload).fields["kind"]

        def answered(done):
            if not done.cancelled() and done.exception() is None:
                with lock:
                    sent.append(Sent(to, channel.sender, kind, done.result()))

        if channel.sender != SERVER:
            with lock:
                sent.append(Sent(channel.sender, to, kind, payload))
        future = call(channel, to, payload)
        future.add_done_callback(answered)
        return future

    with mock.patch.object(LocalChannel, "call", recording):
        yield sent


def to_peers(sent):
    return [one.payload for one in sent if one.to != SERVER]
