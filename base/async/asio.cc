// Asio's code that is no template is compiled once, here.
#include <boost/asio/impl/src.hpp>
