import ast
import functools
import inspect
import itertools
import operator
import traceback

import pytest
import torch
from support.toy import add_patch, plus_one, times_ten

import compat
from compat import Provide, Splice, Wrap

both_ways = pytest.mark.parametrize("in_place", [False, True])


def state(name):
    return compat.status()[name].state


@both_ways
@pytest.mark.parametrize(
    ("target", "call", "stock"),
    [
        ("double", lambda toy: toy.double(2, offset=1), 5),
        ("scaled", lambda toy: toy.scaled(2), 6),
        ("Box.size", lambda toy: toy.Box().size(), 18),
        ("Box.plain", lambda toy: toy.Box().plain(4), 4),
        ("Box.name", lambda toy: toy.Box.name(), "Box"),
    ],
)
def test_wraps_each_kind_of_function_and_restores_it(toy, target, call, stock, in_place):
    before = dict(vars(toy)), dict(vars(toy.Box)), toy.double.__code__
    add_patch("p", Wrap(f"{toy.__name__}:{target}", times_ten, in_place=in_place))
    compat.apply("p", strict=True)
    assert call(toy) == stock * 10
    compat.revert("p")
    assert call(toy) == stock
    assert (dict(vars(toy)), dict(vars(toy.Box))) == before[:2]
    assert toy.double.__code__ is before[2]


def test_wrapping_an_inherited_method_leaves_the_base_alone(toy):
    add_patch("p", Wrap(f"{toy.__name__}:Heir.size", plus_one))
    with compat.applied("p"):
        assert (toy.Heir().size(), toy.Base().size()) == (2, 1)
    assert "size" not in vars(toy.Heir)


def test_in_place_reaches_those_who_imported_the_name(toy):
    imported = toy.double
    add_patch("p", Wrap(f"{toy.__name__}:double", plus_one, in_place=True))
    compat.apply("p")
    assert imported(2) == 5


@both_ways
def test_torch_compile_traces_the_wrapper(toy, in_place):
    add_patch("p", Wrap(f"{toy.__name__}:scaled", plus_one, in_place=in_place))
    compat.apply("p")
    assert torch.compile(lambda x: toy.scaled(x), backend="eager", fullgraph=True)(torch.ones(())) == 4


@pytest.mark.parametrize("order", list(itertools.permutations("abcd")))
def test_stacked_edits_revert_in_any_order(toy, order):
    stock, code, target = toy.double, toy.double.__code__, f"{toy.__name__}:double"
    add_patch("a", Wrap(f"{target}.<locals>.step", plus_one))
    add_patch("b", Wrap(target, times_ten, in_place=True))
    add_patch("c", Wrap(target, plus_one))
    add_patch("d", Wrap(target, times_ten))
    compat.apply_all(strict=True)
    on = set("abcd")
    for name in order:
        assert toy.double(2) == ((4 + ("a" in on)) * 10 ** ("b" in on) + ("c" in on)) * 10 ** ("d" in on)
        assert {n for n in "abcd" if state(n) == "applied"} == on
        compat.revert(name)
        on.remove(name)
    assert toy.double is stock
    assert toy.double.__code__ is code


def call_hook_first(tree, hook):
    tree.body.insert(0, ast.parse(f"x = {hook}(x)").body[0])


def test_spliced_source_shows_in_getsource_and_tracebacks(toy):
    add_patch("p", Splice(f"{toy.__name__}:fail", call_hook_first, str.upper))
    compat.apply("p")
    assert "_compat_hook" in inspect.getsource(toy.fail)
    with pytest.raises(KeyError, match="A") as raised:
        toy.fail("a")
    assert traceback.extract_tb(raised.tb)[-1].line == "raise KeyError(x)"


def test_provide_binds_and_unbinds(toy):
    add_patch("p", Provide(f"{toy.__name__}:answer", lambda: 42))
    with compat.applied("p"):
        assert toy.answer == 42
    assert not hasattr(toy, "answer")


@pytest.mark.parametrize(
    ("make_edit", "complaint"),
    [
        (lambda m: Wrap(f"{m}:gone", plus_one), "expected a function, found no such name"),
        (lambda m: Wrap(f"{m}:Gone.size", plus_one), "expected Gone to exist"),
        (lambda m: Wrap(f"{m}:Box", plus_one), "expected a function, found <class"),
        (lambda m: Wrap(f"{m}:fail", lambda original, y: 0), "expected the parameters (y), found (x)"),
        (lambda m: Wrap(f"{m}:double", lambda original, x: 0), "found (x, offset)"),
        (lambda m: Wrap(f"{m}:fail", lambda original, y: 0, in_place=True), "expected the parameters (y)"),
        (lambda m: Wrap(f"{m}:double.<locals>.gone", plus_one), "expected one nested function gone, found"),
        (lambda m: Wrap(f"{m}:count", plus_one, in_place=True), "found a generator"),
        (lambda m: Provide(f"{m}:fail", int), "expected the name to be missing"),
        (lambda m: Provide(f"{m}:new", lambda: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_a_mismatch_undoes_the_whole_patch_and_warns_once(toy, make_edit, complaint, caplog):
    before, code = dict(vars(toy)), toy.scaled.__code__
    good = Wrap(f"{toy.__name__}:scaled", plus_one, in_place=True), Wrap(f"{toy.__name__}:_make", plus_one)
    add_patch("p", *good, make_edit(toy.__name__))
    compat.apply_all()
    entry = compat.apply_all()["p"]
    assert entry.state == "failed"
    assert complaint in entry.reason
    assert [complaint in message for message in caplog.messages] == [True]
    assert vars(toy) == before
    assert toy.scaled.__code__ is code
    with pytest.raises(compat.PatchError, match="p is not in force"):
        compat.apply_all(strict=True)


@pytest.mark.parametrize("target", ["double", "scaled", "Box.size", "Box.plain"])
def test_a_spliced_function_keeps_its_first_line(toy, target):
    function = operator.attrgetter(target)(toy)
    stock = function.__code__
    add_patch("p", Wrap(f"{toy.__name__}:{target}", plus_one, in_place=True))
    compat.apply("p", strict=True)
    assert function.__code__ is not stock
    assert function.__code__.co_firstlineno == stock.co_firstlineno


def test_a_line_at_the_margin_does_not_end_a_function(toy):
    add_patch("p", Splice(f"{toy.__name__}:Box.ragged", call_hook_first, str.upper))
    compat.apply("p", strict=True)
    assert toy.Box.ragged("x") == ["X", "a\nb", "end"]


def test_a_function_without_source_is_a_mismatch(toy):
    exec("def fail(x): pass", vars(toy))
    add_patch("p", Splice(f"{toy.__name__}:fail", call_hook_first, str))
    assert "expected a function with source" in compat.apply("p").reason


@both_ways
def test_another_librarys_wrapper_survives_us(toy, in_place):
    add_patch("p", Wrap(f"{toy.__name__}:double", plus_one, in_place=in_place))
    compat.apply("p")
    ours = toy.double
    theirs = toy.double = functools.wraps(ours)(lambda x: -ours(x))
    assert (state("p"), toy.double(2)) == ("applied", -5)
    compat.revert("p")
    assert (toy.double, toy.double(2)) == (theirs, -4)
    compat.apply("p")
    assert (toy.double, toy.double(2)) == (theirs, -5)


@both_ways
def test_a_replaced_edit_is_displaced_and_never_clobbered(toy, in_place, caplog):
    add_patch("p", Wrap(f"{toy.__name__}:double", plus_one, in_place=in_place))
    compat.apply("p")
    toy.double = abs
    assert compat.apply_all()["p"].state == "displaced"
    assert "p is not in force" in caplog.text
    with pytest.raises(compat.PatchError, match="replaced our edit"):
        compat.apply("p", strict=True)
    compat.revert("p")
    assert toy.double is abs


def test_foreign_code_swap_is_displaced_and_kept(toy):
    add_patch("p", Wrap(f"{toy.__name__}:fail", plus_one, in_place=True))
    compat.apply("p")
    toy.fail.__code__ = (lambda x: "theirs").__code__
    assert state("p") == "displaced"
    compat.revert("p")
    assert toy.fail(0) == "theirs"


def test_a_copy_of_our_spliced_source_goes_back_to_stock_on_revert(toy):
    add_patch("p", Wrap(f"{toy.__name__}:fail", lambda original, x: "ours", in_place=True))
    compat.apply("p")
    exec(inspect.getsource(toy.fail), vars(toy))
    assert (state("p"), toy.fail(0)) == ("displaced", "ours")
    compat.revert("p")
    with pytest.raises(KeyError):
        toy.fail(0)
