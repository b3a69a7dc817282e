"""Opcodes that address memory, including the asynchronous copies."""

from ..codes import COMBINES, Flag, Space
from .form import Form, Modifiers


def _load(m: Modifiers) -> Form:
    if m.take("volatile", "acquire", "relaxed", "cv"):
        m.flags |= Flag.POLL
    m.drop_hints()
    m.vector()
    return Form("ld", m.type(), space=m.space())


def _store(m: Modifiers) -> Form:
    m.drop_hints()
    return Form("st", m.type(), mode=m.vector(), space=m.space(), has_result=False)


def _atomic(m: Modifiers) -> Form:
    m.drop_hints()
    m.take("noftz")
    return Form(
        "atom", m.type(), mode=m.index(COMBINES), space=m.space(), has_result=m.name == "atom", vector=m.vector()
    )


def _cvta(m: Modifiers) -> Form:
    return Form("from_generic" if m.take("to") else "to_generic", m.type(), space=m.space())


def _isspacep(m: Modifiers) -> Form:
    return Form("isspacep", space=m.space())


def _mapa(m: Modifiers) -> Form:
    return Form("mapa", m.type(), space=m.space())


def _hint(m: Modifiers) -> Form:
    m.left.clear()
    return Form("nop")


def _bulk_copy(m: Modifiers) -> Form:
    if m.take("commit_group", "wait_group"):
        m.take("read")
        return Form("nop")
    rank = int(m.need("1d", "2d", "3d", "4d", "5d")[0]) if m.take("tensor") else 0
    m.take("tile")
    target, source = m.space(), m.space()
    if m.take("prefetch"):
        m.need("L2")
        return Form("nop" if rank else "bulk_prefetch", has_result=False)
    kind = "tensor" if rank else "bulk"
    if target == Space.GLOBAL:
        m.need("bulk_group")
        return Form(f"{kind}_store", mode=rank, has_result=False)
    m.need("mbarrier::complete_tx::bytes")
    m.flag_as("multicast::cluster", Flag.MULTICAST)
    return Form(f"{kind}_load", mode=rank or source, space=target, has_result=False)


def _copy(m: Modifiers) -> Form:
    m.need("async")
    m.drop_hints()
    if m.take("bulk"):
        return _bulk_copy(m)
    if m.take("commit_group"):
        return Form("cp_async_commit", has_result=False)
    if m.take("wait_group", "wait_all"):
        return Form("cp_async_wait", has_result=False)
    if m.take("mbarrier"):
        m.need("arrive")
        m.flag("noinc")
        return Form("cp_async_arrive", m.type(), space=m.space(), has_result=False)
    m.drop({"shared", "shared::cta", "global"})
    return Form("cp_async", has_result=False)


DECODERS = {
    **{"ld": _load, "ldu": _load, "st": _store, "atom": _atomic, "red": _atomic, "cp": _copy},
    **{"cvta": _cvta, "isspacep": _isspacep, "mapa": _mapa},
    **dict.fromkeys(("prefetch", "prefetchu", "createpolicy", "applypriority"), _hint),
}
