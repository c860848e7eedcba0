#include "data/cases/folded_name.h"

#include <map>

#include "runtime/words.h"

namespace ortrain::data {
namespace {

// Each of `letters` is the one at its place in `plain`, followed by `accent`.
struct Spelling {
  std::string_view letters;
  std::string_view plain;
  std::string_view accent;
};

// Unicode's lower case of the letters that have no accent, and its canonical decomposition of the others.
constexpr Spelling kSpellings[] = {
    {"ÆÐØÞĐĦŁŊŒŦΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣΤΥΦΧΨΩЂЄЅІЈЉЊЋЏА", "æðøþđħłŋœŧαβγδεζηθικλμνξοπρστυφχψωђєѕіјљњћџа", ""},
    {"БВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЪЫЬЭЮЯҐẞς", "бвгдежзиклмнопрстуфхцчшщъыьэюяґßσ", ""},
    {"ÀÈÌÒÙàèìòùǛǜǸǹЀЍѐѝḔḕṐṑẀẁẦầẰằỀềỒồỜờỪừỲỳ", "AEIOUaeiouÜüNnЕИеиĒēŌōWwÂâĂăÊêÔôƠơƯưYy", "\u0300"},
    {"ÁÉÍÓÚÝáéíóúýĆćĹĺŃńŔŕŚśŹźǗǘǴǵǺǻǼǽǾǿΆΈΉΊΌΎΏΐάέ", "AEIOUYaeiouyCcLlNnRrSsZzÜüGgÅåÆæØøΑΕΗΙΟΥΩϊαε", "\u0301"},
    {"ήίΰόύώЃЌѓќḈḉḖḗḮḯḰḱḾḿṌṍṒṓṔṕṸṹẂẃẤấẮắẾếỐốỚớỨứ", "ηιϋουωГКгкÇçĒēÏïKkMmÕõŌōPpŨũWwÂâĂăÊêÔôƠơƯư", "\u0301"},
    {"ÂÊÎÔÛâêîôûĈĉĜĝĤĥĴĵŜŝŴŵŶŷẐẑẬậỆệỘộ", "AEIOUaeiouCcGgHhJjSsWwYyZzẠạẸẹỌọ", "\u0302"},
    {"ÃÑÕãñõĨĩŨũṼṽẪẫẴẵẼẽỄễỖỗỠỡỮữỸỹ", "ANOanoIiUuVvÂâĂăEeÊêÔôƠơƯưYy", "\u0303"},
    {"ĀāĒēĪīŌōŪūǕǖǞǟǠǡǢǣǬǭȪȫȬȭȰȱȲȳḠḡḸḹṜṝ", "AaEeIiOoUuÜüÄäȦȧÆæǪǫÖöÕõȮȯYyGgḶḷṚṛ", "\u0304"},
    {"ĂăĔĕĞğĬĭŎŏŬŭЎЙйўḜḝẶặ", "AaEeGgIiOoUuУИиуȨȩẠạ", "\u0306"},
    {"ĊċĖėĠġİŻżȦȧȮȯḂḃḊḋḞḟḢḣṀṁṄṅṖṗṘṙṠṡṤṥṦṧṨṩṪṫẆẇẊẋẎ", "CcEeGgIZzAaOoBbDdFfHhMmNnPpRrSsŚśŠšṢṣTtWwXxY", "\u0307"},
    {"ẏẛ", "yſ", "\u0307"},
    {"ÄËÏÖÜäëïöüÿŸΪΫϊϋЁЇёїḦḧṎṏṺṻẄẅẌẍẗ", "AEIOUaeiouyYΙΥιυЕІеіHhÕõŪūWwXxt", "\u0308"},
    {"ẢảẨẩẲẳẺẻỂểỈỉỎỏỔổỞởỦủỬửỶỷ", "AaÂâĂăEeÊêIiOoÔôƠơUuƯưYy", "\u0309"},
    {"ÅåŮůẘẙ", "AaUuwy", "\u030a"},
    {"ŐőŰű", "OoUu", "\u030b"},
    {"ČčĎďĚěĽľŇňŘřŠšŤťŽžǍǎǏǐǑǒǓǔǙǚǦǧǨǩǮǯǰȞȟ", "CcDdEeLlNnRrSsTtZzAaIiOoUuÜüGgKkƷʒjHh", "\u030c"},
    {"ȀȁȄȅȈȉȌȍȐȑȔȕ", "AaEeIiOoRrUu", "\u030f"},
    {"ȂȃȆȇȊȋȎȏȒȓȖȗ", "AaEeIiOoRrUu", "\u0311"},
    {"ƠơƯư", "OoUu", "\u031b"},
    {"ḄḅḌḍḤḥḲḳḶḷṂṃṆṇṚṛṢṣṬṭṾṿẈẉẒẓẠạẸẹỊịỌọỢợỤụỰựỴỵ", "BbDdHhKkLlMmNnRrSsTtVvWwZzAaEeIiOoƠơUuƯưYy", "\u0323"},
    {"Ṳṳ", "Uu", "\u0324"},
    {"Ḁḁ", "Aa", "\u0325"},
    {"ȘșȚț", "SsTt", "\u0326"},
    {"ÇçĢģĶķĻļŅņŖŗŞşŢţȨȩḐḑḨḩ", "CcGgKkLlNnRrSsTtEeDdHh", "\u0327"},
    {"ĄąĘęĮįŲųǪǫ", "AaEeIiUuOo", "\u0328"},
    {"ḒḓḘḙḼḽṊṋṰṱṶṷ", "DdEeLlNnTtUu", "\u032d"},
    {"Ḫḫ", "Hh", "\u032e"},
    {"ḚḛḬḭṴṵ", "EeIiUu", "\u0330"},
    {"ḆḇḎḏḴḵḺḻṈṉṞṟṮṯẔẕẖ", "BbDdKkLlNnRrTtZzh", "\u0331"},
    {"がぎぐげござじずぜぞだぢづでどばびぶべぼゔゞガギ", "かきくけこさしすせそたちつてとはひふへほうゝカキ", "\u3099"},
    {"グゲゴザジズゼゾダヂヅデドバビブベボヴヷヸヹヺヾ", "クケコサシスセソタチツテトハヒフヘホウワヰヱヲヽ", "\u3099"},
    {"ぱぴぷぺぽパピプペポ", "はひふへほハヒフヘホ", "\u309a"},
};

std::string_view take_letter(std::string_view& words) {
  size_t bytes = 1;
  while (bytes < words.size() && (words[bytes] & 0xc0) == 0x80) ++bytes;
  const std::string_view letter = words.substr(0, bytes);
  words.remove_prefix(bytes);
  return letter;
}

using Replacements = std::map<std::string_view, std::pair<std::string_view, std::string_view>>;

Replacements all_replacements() {
  Replacements replacements;
  for (Spelling spelling : kSpellings) {
    while (!spelling.letters.empty())
      replacements[take_letter(spelling.letters)] = {take_letter(spelling.plain), spelling.accent};
  }
  return replacements;
}

}  // namespace

std::string folded_name(std::string_view name) {
  static const Replacements replacements = all_replacements();
  std::string folded;
  while (!name.empty()) {
    const std::string_view letter = take_letter(name);
    const auto found = replacements.find(letter);
    // What is left of a letter may have another accent, or be a capital.
    folded += found == replacements.end() ? lower_case(letter)
                                          : folded_name(found->second.first).append(found->second.second);
  }
  return folded;
}

}  // namespace ortrain::data
