// The entry point of a core's three compute processors, which do the jobs of jobs.hpp. The first unpacks tiles, the
// second has the matrix unit move them into its registers and the vector unit work on them, and the third packs the
// results.
#include "api/compute/common.h"
#include "api/compute/compute_kernel_hw_startup.h"
#include "api/compute/eltwise_unary/eltwise_unary.h"
#include "api/compute/tile_move_copy.h"

#include "jobs.hpp"
#ifdef TRISC_MATH
#include "vector.hpp"
#endif

namespace sampling {

// The rooms are circular buffers only so that the unpacker knows their formats. The jobs say when they are ready.
uint32_t last_room = Room::kLogits, last_format = unpack_src_format[Room::kLogits];

[[gnu::noinline]] void change_room(uint32_t room) {
    reconfig_data_format_srca(last_room, room);
    copy_init(room);
    last_room = room, last_format = unpack_src_format[room];
}

#if SAMPLING_IS_SIMULATED && defined(ARCH_WORMHOLE) && defined(TRISC_UNPACK)
// A 32-bit tile is unpacked straight into the registers. On Wormhole, copy_tile then adds an empty unpacking, to get
// round a fault of the silicon, and the simulator stops at that. So there alone, the tile is unpacked without it.
inline void copy_tile(uint32_t room, uint32_t tile, uint32_t into) {
    const uint32_t context = unp_cfg_context, format = unpack_dst_format[room];
    if (!is_32bit_input(unpack_src_format[room], format)) return ckernel::copy_tile(room, tile, into);
    set_dst_write_addr(context, format);
    wait_for_dest_available();
    llk_unpack_A(room, tile);
    t6_semaphore_post<p_stall::UNPACK0>(semaphore::UNPACK_TO_DEST);
    if (context) {
        cfg_reg_rmw_tensix<THCON_SEC0_REG2_Unpack_if_sel_cntx1_RMW>(0);
        cfg_reg_rmw_tensix<THCON_SEC0_REG5_Dest_cntx1_address_RMW>(4 * 16);
    } else {
        cfg_reg_rmw_tensix<THCON_SEC0_REG2_Unpack_if_sel_cntx0_RMW>(0);
        cfg_reg_rmw_tensix<THCON_SEC0_REG5_Dest_cntx0_address_RMW>(4 * 16);
    }
    TTI_SETC16(SRCA_SET_Base_ADDR32, 4);
}
#endif

[[gnu::always_inline]] inline void load_tile(uint32_t room, uint32_t tile, uint32_t into) {
    if (unpack_src_format[room] != last_format) change_room(room);
    copy_tile(room, tile, into);
}

inline void find_bests(Job job) {
    for (uint32_t i = 0, tile = job.room * kJobTiles; i < job.tiles; i++, tile++) {
        if (job.is_masked) load_tile(Room::kMasks, tile, Register::kMaskTile);
        load_tile(Room::kLogits, tile, Register::kLogitTile);
        MATH(vector::find_bests(job, i));
    }
}

inline void hash(Job job) {
    load_tile(Room::kConstants, 0, Register::kConstantTile);
    for (uint32_t i = 0, tile = job.room * kJobTiles; i < job.tiles; i++, tile++) {
        load_tile(Room::kMasks, tile, Register::kMaskTile);
        MATH(vector::hash(job, i));
    }
}

inline void weigh(Job job) {
    load_tile(Room::kConstants, 0, Register::kConstantTile);
    MATH(vector::clear_sums(job));
    for (uint32_t i = 0, tile = job.room * kJobTiles; i < job.tiles; i++, tile++) {
        if (job.is_masked) load_tile(Room::kMasks, tile, Register::kMaskTile);
        load_tile(job.is_listed ? Room::kListed : Room::kLogits, job.is_listed ? 0 : tile, Register::kLogitTile);
        MATH(vector::add_weights(job));
    }
    MATH(vector::give_sums());
}

inline Job next_job() {
    Job job;
    cb_wait_front(Room::kJobs, 1);
    job.word = read_tile_value(Room::kJobs, 0, 0);
    cb_pop_front(Room::kJobs, 1);
    return job;
}

}  // namespace sampling

void kernel_main() {
    using namespace sampling;
    // The scan always has jobs, so it sets up while its first tiles are on their way.
    Job job{};
    if (!SAMPLING_IS_SCAN && (job = next_job()).kind == JobKind::kNoMoreJobs) return;
    compute_kernel_hw_startup(Room::kLogits, Room::kResults);
    copy_init(Room::kLogits);
    MATH(vector::set_up(SAMPLING_IS_SCAN));
    if (SAMPLING_IS_SCAN) job = next_job();
    for (; job.kind != JobKind::kNoMoreJobs; job = next_job()) {
        tile_regs_acquire();
#if SAMPLING_IS_SCAN
        find_bests(job);
#else
        if (job.kind == JobKind::kHash) hash(job);
        else weigh(job);
#endif
        tile_regs_commit();
        cb_reserve_back(Room::kResults, 1);
        tile_regs_wait();
        pack_tile(Register::kResultTile, Room::kResults);
        tile_regs_release();
        cb_push_back(Room::kResults, 1);
    }
}
