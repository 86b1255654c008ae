add_library(forkd_async STATIC async.cc)
# Asio's non-template code is compiled once, in async.cc.
target_compile_definitions(forkd_async PUBLIC BOOST_ASIO_SEPARATE_COMPILATION BOOST_ASIO_NO_DEPRECATED)
target_link_libraries(forkd_async PUBLIC forkd_base Boost::headers spdlog::spdlog)
