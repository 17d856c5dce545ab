"""The generative capsule model of Nazabal, Tsagkas and Williams (Neural Computation, 2023).

Inside this package a point is a complex number, so a part ``p`` of an object with translation ``t`` and
scaled rotation ``a`` lies at ``t + a * p``. Shapes use B scenes, M points, K objects and N parts in all.

``inputs`` reads users' scenes. ``explaining`` finds their objects: by ``proposals`` and ``search`` in small
tidy scenes, and otherwise by ``detection``, which goes through ``screening``, ``matching``, ``surprise`` and
``selection``. ``reporting`` refines the answer by ``variational`` inference if asked, and builds the result.
The public names are in :mod:`somcaps.generative`.
"""
