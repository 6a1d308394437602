// Runs llama.cpp's DRY sampler on each request of standard input, and prints a line of adjusted logits for it.
//
// A request is the multiplier, the base, the allowed length and the window, and then three lists, each after
// its length: the breakers, the history and the logits.

#include <cstdio>
#include <iostream>
#include <vector>

#include <llama.h>

// The library exports this for its own tests. The public constructor takes breakers as text, and needs a model.
llama_sampler* llama_sampler_init_dry_testing(int32_t context_size, float multiplier, float base,
                                              int32_t allowed_length, int32_t window,
                                              const std::vector<std::vector<llama_token>>& breakers);

template <typename T>
static std::vector<T> read_list() {
    size_t length = 0;
    std::cin >> length;
    std::vector<T> values(length);
    for (T& value : values) std::cin >> value;
    return values;
}

int main() {
    float multiplier, base;
    int32_t allowed_length, window;
    while (std::cin >> multiplier >> base >> allowed_length >> window) {
        std::vector<std::vector<llama_token>> breakers;
        for (llama_token token : read_list<llama_token>()) breakers.push_back({token});
        llama_sampler* dry =
            llama_sampler_init_dry_testing(window, multiplier, base, allowed_length, window, breakers);
        for (llama_token token : read_list<llama_token>()) llama_sampler_accept(dry, token);

        std::vector<llama_token_data> row;
        for (float logit : read_list<float>()) row.push_back({static_cast<llama_token>(row.size()), logit, 0});
        llama_token_data_array candidates{row.data(), row.size(), -1, false};
        llama_sampler_apply(dry, &candidates);
        for (const llama_token_data& entry : row) std::printf("%.9g ", entry.logit);
        std::printf("\n");
        llama_sampler_free(dry);
    }
}
