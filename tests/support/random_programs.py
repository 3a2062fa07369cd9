"""Random programs that read and change Python's state, and random changes between their calls.

A program is source text, so that two copies of it can run side by side with a state each.
"""

import random
import textwrap

# Each place holds a number. It is the code that makes it, an expression that reads it, and a
# statement that sets it to `V`. A `#` stands for the place's own number.
PLACES = [
    ("g# = 1", "g#", "globals_set#(V)", "def globals_set#(v):\n    global g#\n    g# = v"),
    ("o# = Plain(); o#.n = 1", "o#.n", "o#.n = V"),
    ("o# = Plain()", "getattr(o#, 'n', 1)", "o#.n = V"),
    (
        "o# = Plain(); o#.n = 1",
        "getattr(o#, 'n', 0)",
        "vars(o#).pop('n', 0) if V % 2 else setattr(o#, 'n', V)",
    ),
    ("o# = Plain(); o#.a_n = 1; k# = 'a'", "getattr(o#, f'{k#}_n')", "setattr(o#, k# + '_n', V)"),
    ("o# = Plain(); o#.an = 1", "getattr(o#, 'AN'.lower())", "o#.an = V"),
    ("o# = Plain(); o#.an = 1", "getattr(o#, ''.join(reversed('na')))", "o#.an = V"),
    ("o# = Plain(); o#.n = 1", "vars(o#)['N'.lower()]", "o#.__dict__['N'.lower()] = V"),
    ("o# = Plain(); o#.n = 1", "sum(o#.__dict__.values())", "o#.__dict__.update(other=V)"),
    (
        "o# = Plain(); o#.m = Plain(); o#.m.deep = 1",
        "operator.attrgetter('m.deep')(o#)",
        "o#.m = Plain(); o#.m.deep = V",
    ),
    ("o# = Plain(); o#.far = 1; get# = operator.attrgetter('far')", "get#(o#)", "o#.far = V"),
    ("o# = Plain(); o#.text = 1", "int('{0.text}'.format(o#))", "o#.text = V"),
    (
        "o# = Plain(); o#.n = 1",
        "functools.reduce(getattr, ['n'], o#)",
        "object.__setattr__(o#, 'n', V)",
    ),
    ("o# = Plain(); o#.n = 1", "copy.copy(o#).n", "o#.n = V"),
    ("o# = Plain(); o#.n = [1]", "copy.deepcopy(o#).n[0]", "o#.n[0] = V"),
    ("o# = Slots(); o#.n = 1", "o#.n", "o#.n = V"),
    ("o# = Slots()", "getattr(o#, 'n', 1)", "o#.n = V"),
    ("o# = Data(1)", "dataclasses.asdict(o#)['field']", "o#.field = V"),
    ("o# = Data(1)", "dataclasses.replace(o#).field + (o# == Data(2))", "o#.field = V"),
    ("o# = Data(1)", "matched(o#)", "o#.field = V"),
    ("o# = types.SimpleNamespace(n=1)", "o#.n", "o#.n = V"),
    ("o# = threading.local()", "getattr(o#, 'n', 1)", "o#.n = V"),
    ("o# = Lazy({'n': 1})", "o#.n", "o#.table['n'] = V"),
    ("o# = Plain(); o#.hidden = 1", "o#.shown", "o#.shown = V"),
    ("o# = Plain(); o#.hidden = 1", "o#.kept", "o#.hidden = V; vars(o#).pop('kept', 0)"),
    ("o# = Plain(); o#.n = 1; r# = weakref.ref(o#)", "r#().n", "o#.n = V"),
    ("class C#(Plain): n = 1\nclass D#(C#): pass\no# = D#()", "o#.n", "(C#, D#)[V % 2].n = V"),
    (
        "class C#(Plain): n = 1\nclass D#(Plain): n = 2\no# = C#()",
        "o#.n",
        "o#.__class__ = (C#, D#)[V % 2]",
    ),
    (
        "class C#(Plain):\n    def m(self): return 1\no# = C#()",
        "o#.m()",
        "C#.m = lambda self, v=V: v",
    ),
    (
        "class C#(Plain):\n    def __len__(self): return 1\no# = C#()",
        "len(o#)",
        "C#.__len__ = lambda self, v=V % 9: v",
    ),
    (
        "class C#(Plain): pass\no# = C#()",
        "(2 if o# else 3)",
        "C#.__bool__ = lambda self, v=V: v % 2 == 0",
    ),
    ("def f#(n=1): return n", "f#()", "f#.__defaults__ = (V,)"),
    ("def f#(*, n=1): return n", "f#()", "f#.__kwdefaults__['n'] = V"),
    ("def f#(): return 1", "f#()", "f#.__code__ = (one, two)[V % 2].__code__"),
    ("def f#(): pass", "getattr(f#, 'n', 1)", "f#.n = V"),
    ("get#, set# = cell()", "get#()", "set#(V)"),
    ("d# = {'f': cell()[0]}", "d#['f']()", "d#['f'] = cell(V)[0]"),
    ("p# = functools.partial(lambda n: n, n=1)", "p#()", "p#.keywords['n'] = V"),
    ("f# = functools.lru_cache(lambda: [1])", "f#()[0]", "f#()[0] = V"),
    (
        "d# = [1]; f# = functools.cache(lambda: d#[0])",
        "f#()",
        "d#[0] = V; V % 2 and f#.cache_clear()",
    ),
    ("d# = {}", "d#.get('n', 1)", "d#['n'] = V"),
    ("d# = {'a': 1, 'b': 2}", "next(iter(d#.values()))", "d#['ab'[V % 2]] = d#.pop('ab'[V % 2])"),
    (
        "d# = collections.OrderedDict(a=1, b=2)",
        "next(iter(d#.values()))",
        "d#.move_to_end('ab'[V % 2])",
    ),
    ("d# = collections.defaultdict(int)", "d#['n']", "d#['n'] += V"),
    ("d# = collections.Counter()", "d#['n']", "d#.update(n=V % 3)"),
    ("d# = collections.ChainMap({}, {'n': 1})", "d#['n']", "d#.maps[V % 2]['n'] = V"),
    ("d# = {'n': 1}; v# = types.MappingProxyType(d#)", "v#['n']", "d#['n'] = V"),
    ("d# = {'n': 1}; v# = d#.values()", "sum(v#)", "d#['n'] = V"),
    ("d# = {'n': 1}; m# = d#.get", "m#('n')", "d#['n'] = V"),
    ("d# = weakref.WeakKeyDictionary(); o# = Plain()", "d#.get(o#, 1)", "d#[o#] = V"),
    ("a# = [Plain(), Plain()]; d# = {a#[0]: 1, a#[1]: 2}", "d#[a#[0]]", "a#.reverse()"),
    ("a# = [Plain(), Plain()]; d# = {id(a#[0]): 1}", "d#.get(id(a#[0]), 2)", "a#.reverse()"),
    ("a# = [[], []]", "(2 if a#[0] is a#[1] else 3)", "a#[1] = a#[0] if V % 2 else []"),
    ("a# = [1]", "a#[-1]", "a#.append(V)"),
    ("a# = [1, 2]", "a#[0]", "a#[V % 2] = V"),
    ("a# = collections.deque([1], 2)", "sum(a#)", "a#.append(V)"),
    ("a# = {1}", "len(a#)", "a#.add(V % 4)"),
    ("a# = bytearray([1])", "a#[0]", "a#[0] = V % 200"),
    ("a# = array.array('i', [1])", "a#[0]", "a#[0] = V"),
    ("a# = numpy.ones(1, int)", "int(a#[0])", "a#[0] = V"),
    ("a# = [numpy.int64(1)]", "int(a#[0])", "a#[0] = numpy.int64(V)"),
    ("a# = itertools.count()", "next(a#) % 3", "next(a#)"),
    ("a# = random.Random(0)", "a#.randrange(3)", "a#.seed(V)"),
    ("a# = queue.SimpleQueue()", "a#.qsize()", "a#.put(V)"),
    ("a# = io.StringIO()", "a#.tell()", "print(V, file=a#)"),
    ("a# = contextvars.ContextVar('a', default=1)", "a#.get()", "a#.set(V)"),
    ("m# = types.ModuleType('m'); m#.n = 1", "m#.n", "m#.n = V"),
    ("m# = [types.ModuleType('m')]", "getattr(m#[0], 'n', 1)", "m#[0].n = V"),
    (
        "key# = f'QFUSE_TEST_{SIDE}_#'; os.environ[key#] = '1'",
        "int(os.environ[key#])",
        "os.environ[key#] = str(V)",
    ),
    ("t# = torch.ones(())", "int(t#)", "t#.fill_(V)"),
    ("t# = torch.ones(2); t#.n = 1", "t#.n", "t#.n = V"),
    ("t# = torch.ones(2)", "t#._version", "t#.add_(1)"),
    ("t# = [torch.ones(2)]", "t#[0].shape[0]", "t#[0] = torch.ones(V % 3 + 1)"),
    ("t# = [torch.ones(2), torch.ones(2)]; d# = {t#[0]: 1, t#[1]: 2}", "d#[t#[0]]", "t#.reverse()"),
    ("m# = torch.nn.Module(); m#.n = 1", "m#.n", "m#.n = V"),
    (
        "m# = torch.nn.Module()",
        "len([*m#.buffers()])",
        "m#.register_buffer(f'b{V % 3}', torch.ones(1))",
    ),
    ("m# = torch.nn.Identity()", "m#(1)", "m#.register_forward_hook(lambda m, x, y, v=V: v)"),
    (
        "m# = torch.nn.Sequential(torch.nn.Identity())",
        "int(m#[0].training)",
        "m#.train(V % 2 == 0)",
    ),
    ("class C#: n = 1", "C#.__dict__['N'.lower()]", "C#.n = V"),
    ("class C#: n = 1\no# = C#()", "type(o#).__dict__['N'.lower()]", "C#.n = V"),
    ("class E#(enum.Enum): A = {'n': 1}", "E#.A.value['n']", "E#.A.value['n'] = V"),
    ("class E#(enum.Enum): A = 'a'\nE#.A.n = 1", "E#('a').n", "E#.A.n = V"),
    ("a# = [one]", "len(a#[0].__qualname__)", "a#[0] = (one, cell)[V % 2]"),
    ("a# = [one]", "len(inspect.signature(a#[0]).parameters)", "a#[0] = (one, cell)[V % 2]"),
    (
        "a# = logging.Logger('a')",
        "a#.isEnabledFor(20) + 1",
        "a#.setLevel(V * 10); a#._cache.clear()",
    ),
    ("a# = [Plain()]; a#[0].within = 1", "int('{0[0].within}'.format(a#))", "a#[0].within = V"),
    ("o# = Plain(); o#.n = 1", "getattr(o#, 'n', arg and 2 or 3)", "o#.n = V"),
    ("o# = Plain(); o#.an = o#.bn = 1", "getattr(o#, ('b' if arg else 'a') + 'n')", "o#.bn = V"),
    ("", "arg.n#", "arg.n# = V", "Argument.n# = 1"),
]

PRELUDE = """
import array, collections, contextvars, copy, dataclasses, functools, io, itertools, operator, os
import enum, inspect, logging, queue, random, threading, types, weakref
import numpy, torch

class Plain:
    shown = property(lambda self: self.hidden, lambda self, v: setattr(self, "hidden", v))
    @functools.cached_property
    def kept(self): return self.hidden
class Argument: pass
class Slots: __slots__ = ("n",)
class Lazy:
    def __init__(self, table): self.table = table
    def __getattr__(self, name): return self.table[name]
@dataclasses.dataclass
class Data: field: int
def matched(data):
    match data:
        case Data(n): return n
def one(): return 1
def two(): return 2
def cell(n=1):
    def set(v):
        nonlocal n
        n = v
    return (lambda: n), set
arg = Argument()
"""


def program(seed, places=None):
    """The source of `fn(x, arg)`, of `state()`, which reads every place, and of `changes`."""
    r = random.Random(seed)
    places = places or r.sample(PLACES, r.randint(1, 3))
    lines, body, changes = [PRELUDE], [], []
    for n, (make, read, write, *more) in enumerate(places):
        lines += [text.replace("#", str(n)) for text in (make, *more)]
        read, write = (text.replace("#", str(n)) for text in (read, write))
        written = r.choice([str(r.randrange(5)), f"{read} % 5 + 1", "len(x)"])
        uses = [f"x = x * ({read}) + 1", f"if ({read}) % 2: x = x.round()"]
        body += [r.choice(uses)] * (r.random() < 0.9)
        body += [f"V = {written}; {write}"] * (r.random() < 0.35)
        changes.append(f"def change{n}(V):\n    {write}")
    r.shuffle(body)
    reads = ", ".join(read.replace("#", str(n)) for n, (_, read, *_) in enumerate(places))
    lines += ["def fn(x, arg):", textwrap.indent("\n".join([*body, "return x / 3"]), "    ")]
    lines += [*changes, f"changes = [{', '.join(f'change{n}' for n in range(len(places)))}]"]
    return "\n".join([*lines, f"def state(): return [{reads}]"])
