// Saving in each format, also when the disk is full or the process is killed.
#include "files.hpp"

#include <locale>
#include <thread>

#ifdef __unix__
#include <csignal>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

namespace file_tests {

TEST_CASE("every dtype, layout and name comes back from a save") {
    const Folder folder;
    const fs::path path = folder.path / "saved";
    TensorMap tensors{{odd_name, tensor(2.5)}, {"", Tensor::zeros({0, 3})}, {"a\0b"s, tensor({1}).broadcast_to({5})}};
    for (const DType dtype : all_dtypes)
        for (const Tensor& x : layouts(cube().narrow(2, 0, 3).dtype(dtype))) tensors[text(tensors.size())] = x;
    save_safetensors(path, tensors, {{"format", "pt"}, {odd_name, odd_name}});
    const TensorMap loaded = load_safetensors(path);
    CHECK((loaded.size() == tensors.size() && load_safetensors_metadata(path).at(odd_name) == odd_name));
    const std::string bytes = contents(path);
    for (const auto& [name, x] : view_safetensors(bytes.data(), bytes.size()))
        if (x.dtype() == F64) CHECK(is_inside(x.data<double>(), bytes)); // it was saved aligned
    CHECK(refusal(Safetensors, patched(bytes, "\"38\"", 2, "7")).find("\"37\" is a duplicate") != std::string::npos);
    for (const auto& [name, x] : tensors) {
        if (x.dtype() != BF16) save_npy(path, x);
        for (const Tensor& back : {loaded.at(name), x.dtype() != BF16 ? load_npy(path) : x}) {
            CHECK(back.dtype() == x.dtype());
            CHECK_SAME(back, x);
        }
    }
    const std::uint8_t mask[] = {0, 255, 2};
    save_npy(path, Tensor::wrap(reinterpret_cast<const bool*>(mask), {3}));
    CHECK_SAME(load_npy(path), tensor({0, 1, 1}));
    Tensor owned = Tensor::zeros({3}, Bool);
    std::memcpy(owned.mutable_data<bool>(), mask, 3);
    save_npy(path, owned);
    CHECK_SAME(load_npy(path), tensor({0, 1, 1}));
    save_npy(path, Var::leaf(cube()));
    CHECK((contents(path) == fixture("version1.npy") && folder.count() == 1));
}

TEST_CASE("an npz archive gives back its tensors, also with the fields of Zip64") {
    const Folder folder;
    const fs::path path = folder.path / "saved.npz";
    TensorMap tensors{{odd_name, tensor(2.5)}, {"", Tensor::zeros({0, 3})}, {"a/b.npy", cube()}};
    for (const DType dtype : all_dtypes)
        if (dtype != BF16) tensors[text(dtype)] = cube().transpose().dtype(dtype);
    for (const Int narrow_limit : {0xffffffffLL, 600LL, 0LL}) { // as if 32 bits held no more
        detail::write_npz(path, tensors, narrow_limit);
        const TensorMap loaded = load_npz(path);
        CHECK((contents(path).find("PK\6\6") == std::string::npos) == (narrow_limit > 600));
        CHECK(loaded.size() == tensors.size());
        for (const auto& [name, x] : tensors) {
            CHECK(loaded.at(name).dtype() == x.dtype());
            CHECK_SAME(loaded.at(name), x);
        }
    }
    save_npz(path, {});
    CHECK_ERROR(DTypeError, save_npz(path, {{"w", cube().dtype(BF16)}}), "save_npz", "\"w\"", "f32()");
    CHECK_ERROR(Error, save_npz(path, {{"w", Tensor()}}), "\"w\" is undefined");
    CHECK_ERROR(IoError, save_npz(path, {{"caf\xe9", cube()}}), "UTF-8");
    CHECK_ERROR(IoError, save_npz(path, {{std::string(65532, 'n'), cube()}}), "65531");
    CHECK((load_npz(path).empty() && folder.count() == 1));
}

TEST_CASE("a path may hold any character, as UTF-8 or as a filesystem::path") {
    const Folder folder;
    const fs::path inside = folder.path / U"é重", path = inside / U"😀.npy";
    fs::create_directory(inside);
    save_npy(path, tensor(1.0));
    const auto utf8 = path.u8string();
    const std::string name(utf8.begin(), utf8.end());
    CHECK((fs::exists(path) && load_npy(name).item() == 1));
    save_npy(name, cube());
    CHECK_SAME(load_npy(path), cube());
    CHECK(std::distance(fs::directory_iterator(inside), fs::directory_iterator()) == 1);
    CHECK_ERROR(IoError, load_npy(inside / U"ü"), "ü\": cannot read");
}

TEST_CASE("a locale that groups digits changes no file, and loading takes the memory of the weights") {
    struct Grouping : std::numpunct<char> {
        std::string do_grouping() const override { return "\3"; }
    };
    const Folder folder;
    const Tensor x = Tensor::ones({2621, 401}, U8);
    const std::locale before = std::locale::global(std::locale(std::locale::classic(), new Grouping));
    save_npy(folder.path / "a", x);
    save_safetensors(folder.path / "b", {{"x", x}});
    std::vector<char> buffer(2621 * 401 + 1024);
    Arena arena(buffer.data(), buffer.size());
    const Arena::Use use(arena);
    CHECK(load_npy(folder.path / "a").shape() == x.shape());
    CHECK(load_safetensors(folder.path / "b").at("x").shape() == x.shape());
    std::locale::global(before);
    CHECK(contents(folder.path / "a").find("'shape': (2621, 401), }") == 51);
    CHECK(contents(folder.path / "b").find("[2621,401],\"data_offsets\":[0,1051021]") != std::string::npos);
}

TEST_CASE("a save that fails leaves the old file whole, and nothing beside it") {
    const Folder folder;
    const fs::path path = folder.path / "weights";
    save_npy(path, cube());
    const Tensor huge = tensor(1.0).broadcast_to({Int{1} << 50});
    CHECK_ERROR(DTypeError, save_npy(path, cube().dtype(BF16)), "BF16", "f32()");
    CHECK_ERROR(Error, save_npy(path, Tensor()), "undefined");
    CHECK_ERROR(Error, save_safetensors(path, {{"a", cube()}, {"b", Tensor()}}), "\"b\" is undefined");
    CHECK_ERROR(IoError, save_safetensors(path, {{"__metadata__", cube()}}), "reserves");
    CHECK_ERROR(IoError, save_safetensors(path, {{"caf\xe9", cube()}}), "\"caf?\"", "UTF-8");
    CHECK_ERROR(MemoryError, save_safetensors(path, {{"a", cube()}, {"b", huge}}), "save_safetensors");
    CHECK_ERROR(IoError, save_npy(folder.path / "absent" / "x", cube()), "absent", "cannot write");
    CHECK_ERROR(IoError, save_npy(folder.path, cube()), "cannot write");
#if defined(__unix__) && !defined(__EMSCRIPTEN__)
    rlimit before = {};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit full_disk = {1000, before.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    for (const int count : {300, 100000}) { // fails when the buffer is flushed, and while it is written
        std::string message;
        setrlimit(RLIMIT_FSIZE, &full_disk);
        try {
            save_npy(path, Tensor::zeros({count}));
        } catch (const IoError& error) {
            message = error.what();
        }
        setrlimit(RLIMIT_FSIZE, &before);
        CHECK(message.find("cannot write") != std::string::npos);
    }
    std::signal(SIGXFSZ, handler);
#endif
    CHECK((contents(path) == fixture("version1.npy") && folder.count() == 1));
#ifdef __unix__
    const fs::perms private_file = fs::perms::owner_read | fs::perms::owner_write;
    fs::permissions(path, private_file);
    fs::create_symlink("weights", folder.path / "link");
    save_npy(folder.path / "link", tensor(7.0));
    CHECK((load_npy(path).item() == 7 && fs::status(path).permissions() == private_file));
#endif
}

#ifndef __EMSCRIPTEN__
TEST_CASE("saves of one file at the same time all succeed, and one of them stays") {
    const Folder folder;
    std::thread threads[4];
    std::string errors[4];
    for (int i = 0; i < 4; ++i)
        threads[i] = std::thread([&, i] {
            try {
                for (int repeat = 0; repeat < 5; ++repeat) save_npy(folder.path / "x", Tensor::full({10000}, i));
            } catch (const Error& error) {
                errors[i] = error.what();
            }
        });
    for (std::thread& thread : threads) thread.join();
    for (const std::string& error : errors) CHECK(error == "");
    const std::vector<float> values = load_npy(folder.path / "x").to_vector();
    CHECK((values == std::vector<float>(10000, values[0]) && folder.count() == 1));
}

TEST_CASE("a save removes the drafts that were abandoned, and leaves one that is being written") {
    const Folder folder;
    const fs::path path = folder.path / "weights";
    const auto draft = [&](int slot) { return folder.path / text(".nabla-f08a411e-", slot, ".tmp"); };
    for (const int slot : {0, 1, 3}) write_file(draft(slot), "half a file");
    std::FILE* const held = std::fopen(draft(0).string().c_str(), "r+b"); // which on Windows is the lock
#ifdef __unix__
    flock(fileno(held), LOCK_EX);
#endif
    save_npy(path, cube());
    CHECK((folder.count() == 2 && contents(draft(0)) == "half a file"));
    std::fclose(held);
    save_npy(path, cube());
    CHECK((folder.count() == 1 && contents(path) == fixture("version1.npy")));
}
#endif

#if defined(__unix__) && !defined(__EMSCRIPTEN__)
TEST_CASE("saves that are killed leave the old file, and no pile of drafts") {
    const Folder folder;
    const fs::path path = folder.path / "weights";
    const Tensor large = Tensor::zeros({10000});
    save_npy(path, cube());
    for (int run = 0; run < 4; ++run) {
        const pid_t child = fork();
        if (child == 0) {
            const rlimit limit = {1000, 1000};
            setrlimit(RLIMIT_FSIZE, &limit);
            std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
            save_npy(path, large);
            std::_Exit(0);
        }
        int status = 0;
        CHECK((waitpid(child, &status, 0) == child && WIFSIGNALED(status)));
    }
    CHECK((contents(path) == fixture("version1.npy") && folder.count() <= 2));
    save_npy(path, large);
    CHECK(folder.count() == 1);
}

TEST_CASE("a save follows a chain of links to a file that does not exist yet") {
    const Folder folder;
    fs::create_directory(folder.path / "runs");
    fs::create_symlink(folder.path / "runs" / "last", folder.path / "latest");
    fs::create_symlink("7.npy", folder.path / "runs" / "last");
    save_npy(folder.path / "latest", cube());
    CHECK((fs::is_symlink(folder.path / "latest") && fs::is_symlink(folder.path / "runs" / "last")));
    CHECK(contents(folder.path / "runs" / "7.npy") == fixture("version1.npy"));

    fs::create_symlink("loop", folder.path / "loop");
    fs::create_symlink("absent/x", folder.path / "astray");
    for (const char* name : {"loop", "astray"}) {
        CHECK_ERROR(IoError, save_npy(folder.path / name, cube()), "cannot write");
        CHECK(fs::is_symlink(folder.path / name));
    }
}
#endif

} // namespace file_tests
