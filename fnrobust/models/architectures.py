"""The library's architectures. Importing this module registers them with timm.

After `import fnrobust.models.architectures`, `timm.create_model` knows them by name.
`fnrobust.models.create_model` imports it when it is needed.
"""

from .zoo import cifar, convstem, deepmind, plain_cnn, quick_cnn, variants  # noqa: F401
