"""The CUDA kernel that copies blocks, as PTX, which the driver compiles.

A thread block copies one row of ``table``, or without a table, its own piece of ``total`` bytes. That takes 16 bytes a
thread and step if both ends are aligned, and the rest byte by byte.

With a ``guard`` (see ``GpuStream.copy_guarded``), only the first and the last thread block touch it, since each such
visit to host memory takes the whole GPU a microsecond. The others learn of it through three words at ``votes``:

    0   the verdict: ``launch`` to copy, or one more to skip. ``launch`` grows by two from each launch to the next
    8   the latest launch for which a thread block has begun to look at the guard
    16  how many thread blocks have ended, which the last one sets back to zero
"""

from netdev.gpu.contract import GuardState

THREADS = 256
PIECE_BYTES = 32 << 10  # for one thread block, so that a large row keeps many multiprocessors busy
VOTES_BYTES = 128
PARAMETERS = ("table", "total", "target_base", "source_base", "guard", "epoch", "votes", "launch")

PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry copy_blocks({", ".join(f".param .u64 {name}" for name in PARAMETERS)}) {{
    .reg .pred stop, aligned, guarded, leads, skips;
    .reg .b32 index, last, w<4>;
    .reg .b64 row, word, source, target, size, bulk, lane, at, from, to, guard_at, votes_at, ours, verdict;
    mov.u32 index, %tid.x;
    cvt.u64.u32 lane, index;
    ld.param.u64 guard_at, [guard];
    ld.param.u64 votes_at, [votes];
    ld.param.u64 ours, [launch];
    setp.ne.u64 guarded, guard_at, 0;
    setp.eq.and.u64 leads, lane, 0, guarded;
    mov.u64 verdict, ours;
    @!leads bra DECIDED;
    ld.volatile.global.u64 verdict, [votes_at];
    setp.ge.u64 stop, verdict, ours;
    @stop bra DECIDED;
    atom.global.exch.b64 word, [votes_at+8], ours;
    setp.eq.u64 stop, word, ours;
    @stop bra AWAIT_VERDICT;
    st.volatile.global.u64 [guard_at+8], {GuardState.BUSY:d};
    membar.sys;
    ld.volatile.global.u64 at, [guard_at];
    ld.param.u64 word, [epoch];
    setp.ne.u64 stop, at, word;
    @stop add.u64 verdict, ours, 1;
    @!stop mov.u64 verdict, ours;
    st.volatile.global.u64 [votes_at], verdict;
AWAIT_VERDICT:
    ld.volatile.global.u64 verdict, [votes_at];
    setp.lt.u64 stop, verdict, ours;
    @stop bra AWAIT_VERDICT;
DECIDED:
    setp.ne.u64 skips, verdict, ours;
    bar.red.or.pred skips, 0, skips;
    @skips bra ENDED;

    mov.u32 index, %ctaid.x;
    mul.wide.u32 source, index, {PIECE_BYTES};
    mov.u64 target, source;
    ld.param.u64 size, [total];
    sub.u64 size, size, source;
    min.u64 size, size, {PIECE_BYTES};
    ld.param.u64 row, [table];
    setp.eq.u64 stop, row, 0;
    mad.wide.u32 row, index, 24, row;
    @!stop ld.global.u64 source, [row];
    @!stop ld.global.u64 target, [row+8];
    @!stop ld.global.u64 size, [row+16];
    ld.param.u64 word, [source_base];
    add.u64 source, source, word;
    ld.param.u64 word, [target_base];
    add.u64 target, target, word;
    or.b64 at, source, target;
    and.b64 at, at, 15;
    setp.eq.u64 aligned, at, 0;
    and.b64 bulk, size, -16;
    selp.b64 bulk, bulk, 0, aligned;
    shl.b64 at, lane, 4;
VECTORS:
    setp.ge.u64 stop, at, bulk;
    @stop bra REST;
    add.u64 from, source, at;
    add.u64 to, target, at;
    ld.global.v4.u32 {{w0, w1, w2, w3}}, [from];
    st.global.v4.u32 [to], {{w0, w1, w2, w3}};
    add.u64 at, at, {16 * THREADS};
    bra VECTORS;
REST:
    add.u64 at, bulk, lane;
BYTES:
    setp.ge.u64 stop, at, size;
    @stop bra ENDED;
    add.u64 from, source, at;
    add.u64 to, target, at;
    ld.global.u8 w0, [from];
    st.global.u8 [to], w0;
    add.u64 at, at, {THREADS};
    bra BYTES;

ENDED:
    @!guarded ret;
    bar.sync 0;
    @!leads ret;
    membar.gl;
    mov.u32 last, %nctaid.x;
    sub.u32 last, last, 1;
    atom.global.inc.u32 index, [votes_at+16], last;
    setp.ne.u32 stop, index, last;
    @stop ret;
    membar.sys;
    selp.b64 word, {GuardState.SKIPPED:d}, {GuardState.COPIED:d}, skips;
    st.volatile.global.u64 [guard_at+8], word;
    ret;
}}""".encode()
