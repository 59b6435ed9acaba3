// One pass over a data set, a batch at a time.
#pragma once

#include "../ops/conversion.hpp"
#include "../ops/indexing.hpp"
#include "../ops/pieces.hpp"
#include "../tensor/random.hpp"

namespace nabla {
namespace detail::bases {

/// The batches of `Count` Tensors or Vars. It holds handles to them, so they may be temporaries.
template <class X, int Count>
class Batches {
public:
    using Batch = Several<X, Count>;

    class Iterator {
    public:
        using iterator_category = std::input_iterator_tag;
        using value_type = Batch;
        using difference_type = std::ptrdiff_t;
        using pointer = void;
        using reference = Batch;

        Iterator(const Batches& all, Index number) : all_(&all), number_(number) {}
        Batch operator*() const { return (*all_)[number_]; }
        Iterator& operator++() { return *this = Iterator(*all_, number_ + 1); }
        Iterator operator++(int) { return Iterator(*all_, number_++); }
        bool operator==(const Iterator& other) const { return number_ == other.number_; }
        bool operator!=(const Iterator& other) const { return number_ != other.number_; }

    private:
        const Batches* all_;
        Index number_;
    };

    /// Without `random` the samples keep their order.
    template <class... Xs>
    Batches(Index batch_size, Random* random, const Xs&... data) : data_{data...}, batch_size_(batch_size) {
        const Call call("batches");
        if (batch_size < 1) fail<ShapeError>("the batch size must be positive, not ", batch_size);
        for (const X& x : data_) {
            if (x.rank() == 0) fail<ShapeError>("a tensor of rank 0 has no samples");
            if (shape_of(x)[0] != shape_of(data_[0])[0])
                fail<ShapeError>("shapes ", shape_of(data_[0]), " and ", shape_of(x),
                                 " differ in the number of samples");
        }
        samples_ = shape_of(data_[0])[0];
        if (random) order_ = random->permutation(samples_);
    }

    /// The same without a last batch that is shorter than the others.
    [[nodiscard]] Batches drop_last() const {
        Batches result = *this;
        result.samples_ -= samples_ % batch_size_;
        return result;
    }

    /// The number of batches.
    [[nodiscard]] std::int64_t size() const { return divide_up(samples_, batch_size_); }

    [[nodiscard]] Iterator begin() const { return {*this, 0}; }
    [[nodiscard]] Iterator end() const { return {*this, size()}; }

    [[nodiscard]] Batch operator[](Integer number) const {
        const Call call("batches");
        if (number < -size() || number >= size())
            fail<ShapeError>("batch ", number.value, " is out of range for ", size(), " batches");
        const Index first = (number < 0 ? number + size() : number.value) * batch_size_;
        const Index length = std::min(batch_size_, samples_ - first);
        Batch batch;
        X* part = detail::first_of(batch);
        for (const X& x : data_)
            *part++ = order_.defined() ? x.take(order_.narrow(0, first, length).on(device_of(x)))
                                       : x.narrow(0, first, length);
        return batch;
    }

private:
    X data_[to_size(Count)];
    Tensor order_;
    Index batch_size_;
    Index samples_ = 0;
};

} // namespace detail::bases

/// `for (const auto& [x, y] : batches(32, random, images, labels))` visits every sample, along axis 0, once and in an
/// order that is drawn now. The last batch may be shorter. A batch of a single tensor is that tensor.
template <class... Xs, detail::Require<(sizeof...(Xs) > 0)> = 0>
[[nodiscard]] detail::bases::Batches<detail::Joint<Xs...>, sizeof...(Xs)> batches(Integer size, Random& random,
                                                                                  const Xs&... data) {
    return {size, &random, data...};
}

/// The same in the order of the samples, as views.
template <class... Xs, detail::Require<(sizeof...(Xs) > 0)> = 0>
[[nodiscard]] detail::bases::Batches<detail::Joint<Xs...>, sizeof...(Xs)> batches(Integer size, const Xs&... data) {
    return {size, nullptr, data...};
}

} // namespace nabla
