"""Random steps, drawn from the declarations of all registered primitives."""

from itertools import pairwise

from workbench.analysis.accesses import consumers, producers
from workbench.analysis.recurrences import NoReductionError, is_revisited, recurrences
from workbench.ir.expr import loads
from workbench.ir.program import Block, Loop, blocks_in
from workbench.ir.tree import all_loops, site_of
from workbench.schedule.handles import find, unique_name
from workbench.schedule.primitive import PRIMITIVES

#: How much more often than the others a primitive is tried.
WEIGHTS = {
    "split": 5,
    "fuse": 3,
    "reorder": 5,
    "compute_at": 6,
    "reverse_compute_at": 6,
    "compute_inline": 2,
    "reverse_compute_inline": 2,
    "cache_read": 1.5,
    "cache_write": 1.5,
    "decompose_reduction": 4,
    "compose_reduction": 3,
    "rfactor": 6,
    "vectorize": 2,
    "privatize": 2,
    "private_bins": 6,
    "split_at": 2,
    "merge_shifted": 2,
    "sink": 2,
    "hoist": 2,
    "affine_schedule": 2,
    "rolling_buffer": 2,
    "parallel": 1.5,
    "annotate": 0.2,
    "set_scope": 0.2,
    "add_unit_loop": 0.3,
    "unannotate": 0.2,
    # A CPU does not build a bound loop.
    "bind": 0,
    # These three are always refused.
    "unsafe_set_dtype": 0.01,
    "unsafe_hide_buffer_access": 0.01,
    "annotate_buffer_access": 0.01,
    "online_softmax": 0.01,
}
EARLY = {"rfactor", "private_bins", "privatize", "split_at", "wavefront", "decompose_reduction"}
EARLY |= {"decompose_padding", "fuse_reduction_epilogue", "pad_einsum", "cache_index"}


def _is_revisiting(kernel, block):
    return any(is_revisited(loop, block) for loop in site_of(kernel, block).loops)


def _is_placed(kernel, block):
    here = site_of(kernel, block)
    return any(here.shared_depth(site_of(kernel, x)) for x in consumers(kernel, block))


def _is_start(kernel, block):
    return any(x.accumulation and x.buffer == block.buffer for x in consumers(kernel, block))


#: The blocks on which a primitive has a fair chance.
SUITED = {
    "rfactor": _is_revisiting,
    "privatize": _is_revisiting,
    "decompose_reduction": lambda _, block: block.init is not None,
    "compose_reduction": _is_start,
    "fuse_reduction_epilogue": lambda kernel, x: x.init is not None and consumers(kernel, x),
    "cache_inplace": lambda _, block: block.buffer in block.reads,
    "double_buffer": _is_placed,
    "pad_einsum": lambda _, block: block.accumulation,
    "private_bins": lambda _, block: len(loads(block.target)) > 1,
    "rolling_buffer": _is_placed,
    "compute_at": consumers,
    "compute_inline": consumers,
    "reverse_compute_at": producers,
    "reverse_compute_inline": producers,
}


def _suited(kernel, name):
    return [x for x in kernel.blocks if name not in SUITED or SUITED[name](kernel, x)]


def _affine_map(rng, rank, count):
    """Positions or times: one or two of the loops each, and a small offset."""
    names = [f"x{axis}" for axis in range(rank)]
    sums = [rng.sample(names, min(rng.choice((0, 1, 1, 2)), rank)) for _ in range(count)]
    places = (" + ".join([*terms, str(rng.randint(-1, 2))]) for terms in sums)
    return f"lambda {', '.join(names)}: ({', '.join(places)},)"


def _index_map(rng, rank):
    names = [f"x{axis}" for axis in range(rank)]
    places = rng.sample(names, rank) or ["0"]
    for _ in range(rng.randrange(3) if names else 0):
        axis, factor = rng.randrange(len(places)), rng.choice((2, 3, 4))
        old = places[axis]
        match rng.randrange(5):
            case 0:
                places[axis] = f"{old} + {factor}"
            case 1:
                places[axis] = f"{old} + {rng.choice(names)}"
            case 2:
                places[axis] = f"({old}) * {factor * 4} + {places[-1]}"
                places = places[:-1] or places
            case _:
                places[axis] = f"({old}) // {factor}"
                places.insert(rng.randint(0, len(places)), f"({old}) % {factor}")
    return f"lambda {', '.join(names)}: ({', '.join(places)},)"


class Drawing:
    """The arguments of one step. Later ones are drawn to suit the first."""

    def __init__(self, rng, kernel, declared):
        self.rng, self.kernel, self.declared = rng, kernel, declared
        self.block, self.loop = rng.choice(kernel.blocks), None
        if (suited := _suited(kernel, declared.name)) and rng.random() < 0.9:
            self.block = rng.choice(suited)
        self.rank = len(self.block.iterators)

    def any_loop(self):
        rng, loops = self.rng, site_of(self.kernel, self.block).loops
        if self.declared.name.endswith("compute_at") and rng.random() < 0.9:
            tied = [
                each
                for each in self.kernel.blocks
                if (
                    each.buffer in self.block.reads
                    if self.declared.name.startswith("reverse")
                    else self.block.buffer in (*each.reads, each.buffer)
                )
            ]
            loops = site_of(self.kernel, rng.choice(tied)).loops if tied else loops
        if self.declared.name in ("rfactor", "private_bins") and rng.random() < 0.9:
            loops = [each for each in loops if is_revisited(each, self.block)]
        if self.loop in loops[:-1]:
            loops = loops[loops.index(self.loop) + 1 :]
        self.loop = rng.choice(loops or all_loops(self.kernel) or ["no_loop"])
        return self.loop

    def nested_loops(self):
        rng, loops = self.rng, site_of(self.kernel, self.block).loops
        count = min(rng.choice((2, 2, 3, 4)), len(loops))
        if self.declared.name == "merge":
            depth = rng.randrange(2)
            found = [
                x for x in all_loops(self.kernel) if len(site_of(self.kernel, x).loops) == depth
            ]
            first = rng.randrange(max(len(found) - 1, 1))
            return found[first : first + 2]
        if self.declared.name == "reorder":
            return rng.sample(loops, count)
        first = rng.randint(0, len(loops) - count)
        return list(loops[first : first + count])

    def neighbours(self):
        """A loop, and a statement next to it."""
        bodies = [self.kernel.body, *(loop.body for loop in all_loops(self.kernel))]
        pairs = [pair for body in bodies for pair in pairwise(body)]
        pairs = [x for a, b in pairs for x in ((a, b), (b, a)) if isinstance(x[0], Loop)]
        return self.rng.choice(pairs or [(self.any_loop(), self.block)])

    def times(self, loop):
        """For each block, its loops skewed, shifted and exchanged alike, and its position."""
        rng, depth = self.rng, len(site_of(self.kernel, loop).loops)
        ranks = [len(site_of(self.kernel, x).loops) - depth for x in blocks_in(loop.body)]
        order, skew = list(range(max(ranks))), rng.choice((0, 0, 1, 2))
        if rng.random() < 0.5:
            rng.shuffle(order)
        cut, maps = rng.choice((len(order), rng.randint(0, len(order)))), []
        for position, rank in enumerate(ranks):
            names = [f"x{axis}" for axis in range(rank)]
            shift = position * rng.randint(0, 1)
            places = [f"x{n} + {skew * bool(n)} * x0 + {shift}" if n < rank else "0" for n in order]
            places.insert(cut, str(position))
            maps.append(f"lambda {', '.join(names)}: ({', '.join(places)},)")
        return maps

    def matched(self):
        """Arguments that only make sense together, for the steps that have such."""
        rng, name = self.rng, self.declared.name
        if name in ("merge_shifted", "sink"):
            loop, other = self.neighbours()
            if name == "merge_shifted":
                return {"first": loop, "second": other, "lag": rng.choice((None, None, 0, 1, 2))}
            return {"statement": other, "loop": loop, "at": self.positions(loop, 1)}
        if name in ("rfactor", "private_bins") and rng.random() < 0.9:
            other = {"factor_axis": rng.choice((0, -1))}
            return other if name == "rfactor" else {"copies": rng.randint(1, 3)}
        if name not in ("split_at", "affine_schedule", "hoist", "privatize", "pack"):
            return {}
        if not isinstance(loop := self.any_loop(), Loop):
            return {}
        return {
            "split_at": lambda: {"at": self.positions(loop, rng.randint(1, 2))},
            "affine_schedule": lambda: {"times": self.times(loop)} if rng.random() < 0.9 else {},
            "hoist": lambda: {"statements": self.block},
            "privatize": lambda: {"buffer": self.block.buffer.name},
            "pack": lambda: {"operand": rng.randint(0, 1)},
        }[name]() | {"loop": loop}

    def positions(self, loop, count):
        if not isinstance(loop, Loop) or self.rng.random() < 0.5:
            return None
        return _affine_map(self.rng, len(site_of(self.kernel, loop).loops), count)

    def buffer(self, choices):
        position = self.rng.randrange(len(choices) or 1)
        if choices and self.declared.name == "transform_layout":
            self.rank = len(choices[position].shape)
        return position

    def numbers(self, name):
        rng = self.rng
        if "order" in name:
            return rng.sample(range(self.rank), self.rank)
        return [rng.randint(1, 4) for _ in range(self.rank if "padding" in name else 2)]

    def factors(self):
        rng = self.rng
        factors = [rng.choice((1, 2, 2, 3, 3, 4, 4, 5, 8)) for _ in range(rng.choice((2, 2, 2, 3)))]
        if rng.random() < 0.9:
            factors[rng.choice((0, 0, 0, 1))] = None
        return factors

    def argument(self, name, kind):
        """A value for a parameter. Raises KeyError where only `suggest` knows of one."""
        rng, block = self.rng, self.block
        if kind.endswith(" | None"):
            return None if rng.random() < 0.6 else self.argument(name, kind[: -len(" | None")])
        touched = (*block.reads, block.buffer)
        texts = {"storage_scope": rng.choice(("global", "local")), "ann_key": "note"}
        texts["dtype"] = rng.choice(("i16", "i32", "i64", "f32", "f64"))
        return {
            "Block": lambda: rng.choice(self.kernel.blocks) if "epilogue" in name else block,
            "Loop": self.any_loop,
            "Location": self.any_loop,
            "Statement": lambda: self.any_loop() if rng.random() < 0.6 else block,
            "Scope": lambda: self.argument(name, "Statement"),
            "Region": self.any_loop,
            "list[Loop]": self.nested_loops,
            "list[Block]": lambda: [rng.choice(self.kernel.blocks)],
            "list[int | None]": self.factors,
            "list[int]": lambda: self.numbers(name),
            "int": lambda: rng.choice((-1, -1, -2, 0) if name == "index" else (0, 1, 1, 2, 3, -1)),
            "float": lambda: rng.randint(0, 1),
            "Constant": lambda: rng.choice((1, "text", [2, 3])),
            "Anything": lambda: 0,
            "bool": lambda: rng.random() < 0.3,
            "str": lambda: texts[name],
            "BufferIndex": lambda: 0 if "write" in name else self.buffer(block.reads),
            "BufferChoice": lambda: touched[self.buffer(touched)].name,
            "IndexMap": lambda: _index_map(rng, self.rank),
        }[kind]()

    def arguments(self):
        given, suggested, matched = {}, None, self.matched()
        # To suggest a place for a block, a primitive tries them all, which is slow.
        follows_suggestion = not matched and self.rng.random() < (
            0.01 if self.declared.name[-3:] == "_at" else 0.2
        )
        for name, parameter in self.declared.signature.parameters.items():
            is_many = parameter.kind is parameter.VAR_POSITIONAL
            kind = f"list[{parameter.annotation}]" if is_many else parameter.annotation
            if name in matched:
                given[name] = matched[name]
                continue
            try:
                if not (given and follows_suggestion):
                    given[name] = self.argument(name, kind)
                    continue
            except KeyError:
                pass
            if suggested is None:
                place = next(iter(given.values()), self.block)
                place = place[0] if isinstance(place, list) and place else place
                can_suggest = self.declared.suggest and isinstance(place, Loop | Block)
                suggested = (self.declared.suggest(self.kernel, place) if can_suggest else {}) or {}
            if name in suggested:
                given[name] = suggested[name]
        return given


def _named(kernel, value):
    if isinstance(value, list):
        return [_named(kernel, each) for each in value]
    return unique_name(kernel, value) if isinstance(value, Loop | Block) else value


def draw_primitive(rng, kernel, is_early=False):
    """The name of a step. Those that need a rare shape come early, before others have spoilt it."""
    names = [name for name, each in PRIMITIVES.items() if each.changes_kernel and each.name == name]
    weights = [WEIGHTS.get(x, 1) * (5 if is_early and x in EARLY else 1) for x in names]
    while True:
        (name,) = rng.choices(names, weights)
        if _suited(kernel, name) or rng.random() < 0.05:
            return name


def form_of(before, name, arguments):
    """What an accepted step is counted as. Each form of `rfactor` has a count of its own."""
    if name != "rfactor":
        return name
    loop = find(before.kernels, arguments["loop"], (Loop,))[1]
    try:
        found = recurrences(before.kernels[0], loop)
    except NoReductionError:
        found = []
    if any(each.selections for each in found):
        return "rfactor (search)"
    if found:
        return "rfactor (through locals)"
    count = sum(bool(x.accumulation) and is_revisited(loop, x) for x in blocks_in(loop.body))
    return "rfactor (several)" if count > 1 else name


def draw_arguments(rng, kernel, name):
    """Arguments for `Schedule.apply`, as plain data. A primitive's `suggest` may refuse."""
    given = Drawing(rng, kernel, PRIMITIVES[name]).arguments()
    return {key: _named(kernel, value) for key, value in given.items()}
