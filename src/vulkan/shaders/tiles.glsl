// A matrix product in tiles (Volkov and Demmel, "Benchmarking GPUs to tune dense linear algebra", 2008). A group
// passes slices of both factors through shared memory, and each invocation keeps blocks of the result in registers.
// The next slice is fetched while this one is multiplied.
//
// The including shader has the parameters `rows`, `columns`, `depth`, `items` and `parts` and the variable `item`, and
// defines the functions declared below. The depth is cut into `parts`, each with a result of its own, so that small
// results fill the device.

layout(constant_id = 0) const uint across = 16; // invocations along the columns
layout(constant_id = 1) const uint blocks = 2;  // each has blocks x blocks squares of 4 x 4
layout(constant_id = 2) const bool left_runs_deep = false; // its neighbours in memory differ in depth
layout(constant_id = 3) const bool right_runs_deep = false;

const uint down = group_size / across, slice = 16;
const uint left_quads = down * blocks, right_quads = across * blocks;

uint part, depth_end;

// Four rows, or columns, from `first` on, at four depths from `k` on: element [depth][row]. Outside the factor, zeros.
mat4 left_square(uint first, uint k);
mat4 right_square(uint first, uint k);
// Four columns of a row that exists.
void store(uint row, uint first_column, vec4 values);

// The spare quad of each line spreads the stores over the banks.
shared vec4 left_slice[slice][left_quads + 1], right_slice[slice][right_quads + 1];

// Which square of a slice this invocation fetches, as (quad, depth). Neighbours fetch neighbours.
uvec2 own_square(uint quads, bool runs_deep) {
    const uint self = gl_LocalInvocationID.x;
    return runs_deep ? uvec2(self / 4, self % 4 * 4) : uvec2(self % quads, self / quads * 4);
}

void main() {
    const uint tiles_across = divide_up(columns, 4 * right_quads), tiles_down = divide_up(rows, 4 * left_quads);
    const uint first_column = group_number() % tiles_across * 4 * right_quads;
    const uint first_row = group_number() / tiles_across % tiles_down * 4 * left_quads;
    part = group_number() / tiles_across / tiles_down % parts;
    item = group_number() / tiles_across / tiles_down / parts;
    const uint part_depth = divide_up(divide_up(depth, parts), slice) * slice, depth_begin = part * part_depth;
    depth_end = min(depth, depth_begin + part_depth);

    const uint self = gl_LocalInvocationID.x, x = self % across, y = self / across;
    const uvec2 left_own = own_square(left_quads, left_runs_deep), right_own = own_square(right_quads, right_runs_deep);
    const bool fetches_left = self < 4 * left_quads, fetches_right = self < 4 * right_quads;
    mat4 sums[blocks][blocks], left, right;
    [[unroll]] for (uint i = 0; i < blocks; ++i)
        [[unroll]] for (uint j = 0; j < blocks; ++j) sums[i][j] = mat4(0);

    // The first round only fetches, and the last only multiplies.
    for (uint k = depth_begin; k < depth_end + slice; k += slice) {
        if (k < depth_end && fetches_left) left = left_square(first_row + 4 * left_own.x, k + left_own.y);
        if (k < depth_end && fetches_right) right = right_square(first_column + 4 * right_own.x, k + right_own.y);
        if (k > depth_begin) {
            for (uint step = 0; step < slice; ++step) {
                [[unroll]] for (uint i = 0; i < blocks; ++i) {
                    [[unroll]] for (uint j = 0; j < blocks; ++j) {
                        const vec4 a = left_slice[step][y + i * down], b = right_slice[step][x + j * across];
                        [[unroll]] for (int row = 0; row < 4; ++row)
                            sums[i][j][row] = fma(vec4(a[row]), b, sums[i][j][row]);
                    }
                }
            }
        }
        if (k >= depth_end) break;
        barrier();
        [[unroll]] for (uint step = 0; step < 4; ++step) {
            if (fetches_left) left_slice[left_own.y + step][left_own.x] = left[step];
            if (fetches_right) right_slice[right_own.y + step][right_own.x] = right[step];
        }
        barrier();
    }

    [[unroll]] for (uint i = 0; i < blocks; ++i) {
        [[unroll]] for (uint j = 0; j < blocks; ++j) {
            [[unroll]] for (uint line = 0; line < 4; ++line) {
                const uint row = first_row + 4 * (y + i * down) + line;
                if (row < rows) store(row, first_column + 4 * (x + j * across), sums[i][j][line]);
            }
        }
    }
}
