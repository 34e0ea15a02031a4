from phisdk.torch.aten._table import Lowering, Overload

DECOMPOSITIONS: dict[Overload, Lowering] = {}
KEEP_WHOLE: frozenset[Overload] = frozenset()
