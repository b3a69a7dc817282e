"""Opcodes for control flow and synchronization, and those that a warp executes as one."""

from ..codes import COMBINES, SCALED_TYPES, SHUFFLES, VOTES, Flag
from .form import Form, Members, Modifiers


def _control(m: Modifiers) -> Form:
    m.drop({"uni", "u32"})
    return Form({"ret": "exit", "nanosleep": "sleep"}.get(m.name, m.name), has_result=False)


def _indexed_branch(m: Modifiers) -> Form:
    m.need("idx")
    m.take("uni")
    return Form("branch_index", has_result=False)


def _fence(m: Modifiers) -> Form:
    orders_shared = "proxy" in m.left and m.take("async") and "global" not in m.left
    m.left.clear()
    return Form("proxy_fence" if orders_shared else "nop", has_result=False)


def _grid_dependency(m: Modifiers) -> Form:
    return Form(
        f"dependency_{'wait' if m.need('wait', 'launch_dependents') == 'wait' else 'trigger'}", has_result=False
    )


def _barrier(m: Modifiers) -> Form:
    if m.take("warp"):
        m.need("sync")
        return Form("warp_sync", has_result=False)
    aligned = Members.WARP if m.take("aligned") else Members.NONE
    if m.take("cluster"):
        m.drop_hints()
        return Form(f"cluster_{m.need('arrive', 'wait')}", has_result=False, members=aligned)
    m.take("cta")
    action = m.need("sync", "arrive", "red")
    if action == "red":
        m.flag("and", "or")
        m.drop({"popc", "u32", "pred"})
    return Form(f"bar_{action}", has_result=action == "red", members=aligned if action == "sync" else Members.WARP)


def _mbarrier(m: Modifiers) -> Form:
    m.drop_hints()
    m.need("b64")
    space = m.space()
    if m.take("arrive"):
        m.flag("expect_tx")
        return Form("mbarrier_arrive", space=space)
    if m.take("try_wait", "test_wait"):
        m.take("parity")
        return Form("mbarrier_wait", space=space)
    action = m.need("init", "inval", "expect_tx").removesuffix("_tx")
    return Form(f"mbarrier_{action}", space=space, has_result=False)


def _exchange(m: Modifiers) -> Form:
    m.need("sync")
    if m.name == "elect":
        return Form("elect", members=Members.LAST_OPERAND)
    mode = m.index({"shfl": SHUFFLES, "vote": VOTES, "redux": COMBINES}[m.name])
    return Form(m.name, m.need("u32", "s32", "b32", "pred").replace("b", "u"), mode=mode, members=Members.LAST_OPERAND)


def _activemask(m: Modifiers) -> Form:
    return Form("activemask", m.type())


def _whole_warp(m: Modifiers) -> Members:
    m.drop({"sync", "aligned"})
    m.flags |= Flag.WHOLE_WARP
    return Members.WARP


def _setmaxnreg(m: Modifiers) -> Form:
    m.drop({"inc", "dec", "sync", "aligned"})
    return Form("setmaxnreg", m.type(), has_result=False, members=Members.WARP)


def _matrix_move(m: Modifiers) -> Form:
    m.need("m8n8")
    m.need("b16")
    m.take("x1", "x2", "x4")
    m.flag("trans")
    return Form(m.name, space=m.space(), has_result=m.name != "stmatrix", members=_whole_warp(m))


def _scaled_mma(m: Modifiers) -> Form:
    """`type` is the width of a value's place. `mode` has four bits each for A's, B's and the scales' type and count."""
    m.need("kind::mxf4", "kind::mxf4nvf4", "kind::mxf8f6f4")
    place = {"m16n8k32": "u8", "m16n8k64": "u4"}[m.need("m16n8k32", "m16n8k64")]
    count = int(m.need("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")[-2])
    m.drop({"row", "col", "f32"})
    fields = (m.index(SCALED_TYPES), m.index(SCALED_TYPES), m.index(SCALED_TYPES), count)
    mode = sum(field << 4 * at for at, field in enumerate(fields))
    return Form("scaled_mma", place, mode=mode, members=_whole_warp(m))


def _mma(m: Modifiers) -> Form:
    if m.take("block_scale"):
        return _scaled_mma(m)
    m.need("m16n8k8", "m16n8k16", "m16n8k32", "m16n8k64")
    m.drop({"row", "col"})
    m.flag("satfinite")
    inputs = ("s4", "u4", "s8", "u8", "e4m3", "e5m2", "f16", "bf16", "tf32")
    m.need(m.need("f32", "s32"))
    return Form("mma", m.need(*inputs), m.need(*inputs), members=_whole_warp(m))


def _wgmma(m: Modifiers) -> Form:
    members = _whole_warp(m)
    action = m.need("mma_async", "fence", "commit_group", "wait_group")
    if action != "mma_async":
        return Form(f"wgmma_{action.removesuffix('_group')}", has_result=False, members=members)
    m.drop({word for word in m.left if word.startswith("m64n")})
    m.flag("satfinite")
    m.need("f32", "s32")
    return Form("wgmma", m.type(), m.type(), members=members)


DECODERS = {
    **dict.fromkeys(("bra", "ret", "exit", "trap", "nanosleep"), _control),
    **dict.fromkeys(("shfl", "vote", "redux", "elect"), _exchange),
    **dict.fromkeys(("ldmatrix", "stmatrix", "movmatrix"), _matrix_move),
    **{"bar": _barrier, "barrier": _barrier, "mbarrier": _mbarrier, "fence": _fence, "membar": _fence},
    **{"griddepcontrol": _grid_dependency, "setmaxnreg": _setmaxnreg, "activemask": _activemask},
    **{"mma": _mma, "wgmma": _wgmma, "brx": _indexed_branch},
}
