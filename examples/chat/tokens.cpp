// Runs the tokenizer alone, for tools/check_chat.py.
//
//     tokens FOLDER < REQUEST
//
// The request is JSON, {"encode": [TEXT...], "decode": [[TOKEN...]...]}, and the answer has the results in their
// places. A decoded text is a list with what is printed after each token, and at the end.
#include "tokenizer.hpp"

#include <iostream>

#include <unicode/uchar.h>

using namespace chat;

int main(int argc, char** argv) try {
    if (argc != 2) throw std::runtime_error("usage: tokens FOLDER < REQUEST");
    const Tokenizer tokenizer = load_tokenizer(argv[1]);
    Json request = Json::parse(std::cin);
    for (Json& text : request.at("encode")) text = tokenizer.encode(text.get<std::string>());
    for (Json& tokens : request.at("decode")) {
        Utf8Stream stream;
        for (Json& token : tokens) token = stream.add(tokenizer.bytes_of(token));
        tokens.push_back(stream.end());
    }
    // ICU cannot tell whether a character from a later version of Unicode is a letter, so the check must know which it
    // has.
    request["unicode_version"] = U_UNICODE_VERSION;
    for (UChar32 character = 0; character <= UCHAR_MAX_VALUE; ++character)
        if (u_charType(character) != U_UNASSIGNED) request["known_characters"].push_back(character);
    std::cout << request << '\n';
    return 0;
} catch (const std::exception& error) {
    std::cerr << "tokens: " << error.what() << '\n';
    return 1;
}
