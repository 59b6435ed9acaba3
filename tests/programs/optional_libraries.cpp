// DLPack. It is skipped on a machine without its header, unless an argument is given.
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif

#include "nablatensor.hpp"

#include <iostream>

using namespace nabla;

#define EXPECT(...) expect(__VA_ARGS__, __LINE__)

namespace {

int failures = 0;

[[maybe_unused]] void expect(bool holds, int line) {
    if (!holds) std::cerr << __FILE__ << ":" << line << ": failed\n", ++failures;
}

#ifdef DLPACK_DLPACK_H_

/// The transpose of the last six of its values.
struct Producer {
    float values[7] = {-1, 0, 1, 2, 3, 4, 5};
    std::int64_t shape[2] = {3, 2}, strides[2] = {1, 3};
    int deletions = 0;
    DLManagedTensor managed = {{values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, sizeof(float)},
                               this,
                               [](DLManagedTensor* self) { ++static_cast<Producer*>(self->manager_ctx)->deletions; }};
};

template <class Kind>
bool is_refused(void (*spoil)(DLTensor&), const char* reason) {
    Producer producer;
    spoil(producer.managed.dl_tensor);
    try {
        static_cast<void>(from_dlpack(&producer.managed));
    } catch (const Kind& error) {
        return producer.deletions == 1 && std::strstr(error.what(), reason);
    }
    return false;
}

void test_imports() {
    Producer strided, compact;
    Tensor x = from_dlpack(&strided.managed), row = x[1];
    EXPECT(x.to_vector() == std::vector<float>{0, 3, 1, 4, 2, 5});
    x.close();
    EXPECT(strided.deletions == 0 && row.to_vector() == std::vector<float>{1, 4});
    row.close();
    EXPECT(strided.deletions == 1);

    compact.managed.dl_tensor.strides = nullptr;
    x = from_dlpack(&compact.managed);
    EXPECT(x.data<float>() == compact.values + 1);
    x += 1;
    EXPECT(x.at({0, 0}) == 1 && compact.values[1] == 0 && compact.deletions == 1);

    Producer mask; // any byte but 0 is true
    std::memcpy(mask.values + 1, "\0\xff\2\0\1\x80", 6);
    mask.managed.dl_tensor.dtype = {6, 8, 1};
    x = from_dlpack(&mask.managed);
    EXPECT(x.sum().item() == 4 && x.eq(true).to_vector() == std::vector<float>{0, 0, 1, 1, 1, 1});
    x.close();

    EXPECT(is_refused<DeviceError>([](DLTensor& t) { t.device.device_type = kDLVulkan; }, "CPU"));
    EXPECT(is_refused<DTypeError>([](DLTensor& t) { t.dtype = {kDLComplex, 64, 1}; }, "complex64"));
    EXPECT(is_refused<DTypeError>([](DLTensor& t) { t.dtype.lanes = 4; }, "4 lanes"));
    EXPECT(is_refused<ShapeError>([](DLTensor& t) { t.shape[0] = -1; }, "negative"));
    EXPECT(is_refused<Error>([](DLTensor& t) { t.byte_offset = 1; }, "aligned"));
    EXPECT(is_refused<Error>([](DLTensor& t) { t.data = nullptr; }, "null"));
}

void test_exports() {
    Tensor x = tensor({{1, 2, 3}, {4, 5, 6}});
    DLManagedTensor* const managed = to_dlpack(x.transpose());
    const DLTensor& t = managed->dl_tensor;
    EXPECT(t.data == x.data<float>() && t.ndim == 2 && t.shape[0] == 3 && t.strides[0] == 1 && t.strides[1] == 3);
    x *= 0;
    x.close();
    EXPECT(static_cast<const float*>(t.data)[5] == 6 && t.device.device_type == kDLCPU);
    managed->deleter(managed);

    const std::pair<DType, int> codes[] = {{DType::F32, 232},  {DType::F64, 264}, {DType::F16, 216},
                                           {DType::BF16, 416}, {DType::I8, 8},    {DType::U8, 108},
                                           {DType::I32, 32},   {DType::I64, 64},  {DType::Bool, 608}};
    for (const auto& [dtype, code_and_bits] : codes) {
        DLManagedTensor* const flipped = to_dlpack(tensor({0, 1}, dtype).flip(0));
        EXPECT(100 * flipped->dl_tensor.dtype.code + flipped->dl_tensor.dtype.bits == code_and_bits);
        const Tensor back = from_dlpack(flipped);
        EXPECT(back.dtype() == dtype && back.to_vector() == std::vector<float>{1, 0});
    }
    EXPECT(from_dlpack(to_dlpack(Tensor::zeros({0, 2}))).shape() == Shape(0, 2));

#ifdef DLPACK_MAJOR_VERSION
    DLManagedTensorVersioned* versioned = to_dlpack_versioned(tensor(2.0));
    EXPECT(versioned->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
    EXPECT(from_dlpack(versioned).item() == 2);
    versioned = to_dlpack_versioned(tensor(2.0));
    ++versioned->version.major;
    try {
        EXPECT(!from_dlpack(versioned).defined());
    } catch (const Error& error) {
        EXPECT(std::strstr(error.what(), "version") != nullptr);
    }
#endif
}

bool test_dlpack() {
    test_imports();
    test_exports();
    EXPECT(memory_stats().live == 0);
    return true;
}

#else
bool test_dlpack() { return false; }
#endif

} // namespace

int main(int argc, char**) {
    const bool has_dlpack = test_dlpack();
    if (!has_dlpack) std::cout << "skipped: DLPack, for want of dlpack/dlpack.h\n";
    return failures > 0 || (argc > 1 && !has_dlpack) ? 1 : 0;
}
