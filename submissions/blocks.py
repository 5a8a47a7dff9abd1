"""Cuts matrices into the blocks that SOAP and Shampoo precondition, in either framework."""

from typing import Any, NamedTuple

from timetrial.submissions.baseline_settings import BlockSettings


class Tiling(NamedTuple):
    """A part of a matrix whose blocks have one shape. A range's step is a block's side."""

    rows: range
    columns: range
    #: The axes of a stack of blocks that have a factor: 1 for the rows, and 2 for the columns.
    axes: tuple[int, ...]

    @property
    def block_count(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.step, self.columns.step

    @property
    def factor_shapes(self) -> dict[int, tuple[int, int]]:
        return {axis: (self.shape[axis - 1],) * 2 for axis in self.axes}

    @property
    def place(self) -> tuple[slice, ...]:
        """Its index in a stack of matrices."""
        return slice(None), *(slice(side.start, side.stop) for side in (self.rows, self.columns))

    def cut(self, matrices: Any) -> Any:
        """From a stack of matrices to a stack of blocks."""
        rows, columns, _ = self
        grid = matrices[self.place].reshape(-1, len(rows), rows.step, len(columns), columns.step)
        return grid.swapaxes(2, 3).reshape(-1, *self.shape)

    def join(self, blocks: Any) -> Any:
        """From a stack of blocks to what belongs at `place`."""
        rows, columns, _ = self
        grid = blocks.reshape(-1, len(rows), len(columns), *self.shape).swapaxes(2, 3)
        return grid.reshape(-1, len(rows) * rows.step, len(columns) * columns.step)


def tilings(shape: tuple[int, ...], settings: BlockSettings) -> list[Tiling]:
    """Up to four, since each side has its full blocks and a remainder."""
    axes = tuple(axis for axis, side in enumerate(shape, 1) if side <= settings.max_side)

    def parts(side: int) -> list[range]:
        size = int(settings.block_size) if side <= settings.max_side else side
        end = side - side % size
        return [part for part in (range(0, end, size), range(end, side, side - end or 1)) if part]

    return [Tiling(rows, columns, axes) for rows in parts(shape[0]) for columns in parts(shape[1])]


def transformed(blocks: Any, by_axis: dict[int, Any], backwards: bool = False) -> Any:
    """`A.T @ X @ B`, or backwards `A @ X @ B.T`. An axis without its A or B stays as it is."""
    for axis, matrices in by_axis.items():
        matrices = matrices.mT if backwards else matrices
        blocks = matrices.mT @ blocks if axis == 1 else blocks @ matrices
    return blocks
