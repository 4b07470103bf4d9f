"""The library's architectures. Importing this module registers them with timm.

After `import fnrobust.models.architectures`, `timm.create_model` knows them by name.
`fnrobust.models.create_model` imports it when it is needed.
"""

from . import _cifar, _convstem, _deepmind, _quick_cnn, _variants  # noqa: F401

__all__: list[str] = []
