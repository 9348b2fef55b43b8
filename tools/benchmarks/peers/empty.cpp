// What any C++ program costs.
int main() {}
