"""How models and updates travel between the server and its clients.

Start at codec.py, which has the interface. plain.py sends weights as they are, compressed.py sends rounded
differences, and secure.py masks updates so that the server learns only their sum. dp.py adds differential privacy to
any of the three. `make_codec` chooses among them, and is the only place that does.
"""

from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.updates.codec import UpdateCodec
from fedgraph.federation.updates.compressed import CompressedCodec
from fedgraph.federation.updates.dp import DpCodec
from fedgraph.federation.updates.plain import PlainCodec
from fedgraph.federation.updates.secure import Masker, SecureCodec


def make_codec(config: ClientRunConfig, masker: Masker | None = None) -> UpdateCodec:
    """Return the codec that a run's `compression` and `privacy` call for.

    Args:
        config: The run's config.
        masker: At a client, the holder of its keys for secure aggregation.
    """
    codec: UpdateCodec = PlainCodec(config)
    if config.privacy.secure_aggregation:
        codec = SecureCodec(config, masker or Masker())
    elif config.compression.model != "none":
        codec = CompressedCodec(config)
    return DpCodec(config, codec) if config.privacy.dp.on else codec
